import numpy as np
import pytest

from forge_lab.data import Row
from forge_lab.settings import FimSettings
from forge_lab.widgets.tokens import GREEN, label_view
from forge_lessons.conversion import padding_waste
from forge_lessons.infilling import fim_explorer, infill_view


def test_the_sliders_change_what_is_shown(shards):
    ids = [*shards.tokenizer.encode("<script>alert('a long enough text')</script>"), 0]
    sliders, view = fim_explorer(shards.tokenizer, ids, FimSettings(fim_rate=0, fim_spm_rate=0)).children
    rate, spm_rate, _, draw = sliders.children
    assert 'title="middle"' not in view.value and "&lt;script&gt;" in view.value
    rate.value = 1
    assert view.value.index('title="prefix"') < view.value.index('title="suffix"')
    spm_rate.value = 1
    assert view.value.index('title="prefix"') > view.value.index('title="suffix"')
    before, draw.value = view.value, 1
    assert view.value != before


def test_only_trained_tokens_are_green_and_text_stays_text(shards):
    question, answer = shards.tokenizer.encode("<b>Q"), shards.tokenizer.encode("<i>数")
    shown = label_view(
        shards.tokenizer, Row(np.array(question + answer), np.array([-100] * len(question) + answer))
    )
    assert 'none">&lt;b&gt;Q</span>' in shown.data and f'{GREEN}">&lt;i&gt;数</span>' in shown.data
    assert "<script>" not in infill_view("a", "<script>", "b").data


def test_padding_waste():
    assert padding_waste(np.array([1, 3, 2, 2, 5]), 2) == pytest.approx(2 / 15)
