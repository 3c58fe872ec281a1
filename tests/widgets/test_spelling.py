"""Every view of tokens shows whole characters, though a token may hold only part of one."""

import re
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers as tk

import forge_lab as fl
from forge_lab.data import IGNORE, Row, Segment, Tokenizer
from forge_lab.data.spelling import first_tokens, spell
from forge_lab.recipes.inspect import inspect
from forge_lab.widgets import label_view, player, token_view
from forge_lab.widgets.tokens import GREEN
from forge_lessons.infilling import fim_view

TEXT = "café “naïve” 你好，世界 🙂👍🏽 \ufffd <b>"


def byte_fallback():
    """Like Llama 2's: a character outside the vocabulary becomes one token for each byte."""
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    backend = tk.Tokenizer(tk.models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    backend.normalizer = tk.normalizers.Replace(" ", "▁")
    steps = tk.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    return Tokenizer(backend.to_str(), {"eos_token": "</s>"})


@pytest.fixture(
    params=[
        lambda: Tokenizer.train(["plain"], 263),
        lambda: Tokenizer.train([" 你 佡 佢 “ ” ‘ ’"], 268),  # tokens such as a space with half a character
        byte_fallback,
    ],
    ids=["bytes", "merged bytes", "byte fallback"],
)
def tokenizer(request):
    return request.param()


def shown(view):
    return unescape(re.sub("<.*?>", "", view.data[view.data.index("<pre") :]))


def test_the_token_view_shows_the_text_and_every_id(tokenizer):
    ids = tokenizer.encode(TEXT)
    view = token_view(tokenizer, np.array(ids))
    assert shown(view) == TEXT
    titles = re.findall('title="(.*?)"', view.data)
    assert " ".join(titles).split() == list(map(str, ids)) and titles[:3] == list(map(str, ids[:3]))


def test_labels_that_begin_inside_a_character_do_not_break_it(tokenizer):
    ids = tokenizer.encode("a界b")
    view = label_view(tokenizer, Row(np.array(ids), np.array([IGNORE, IGNORE, *ids[2:]])))
    assert shown(view) == "a界b" and f'{GREEN}">界b<' in view.data


def test_the_player_shows_a_character_once_all_its_tokens_are_decided(tokenizer):
    ids = tokenizer.encode("é界")
    history = {"positions": [2, 3, 4], "decided_at": [1, 3, 2], "confidences": [0.9, 0.8, 0.5]}
    view = player(SimpleNamespace(**history, filled=lambda _: ids, forward_passes=3), ids[:2], tokenizer)
    assert shown(view) == "é界" and re.findall('title="(.*?)"', view.data) == ["pass 3, confidence 0.5000"]


def test_a_window_that_cuts_characters_shows_their_bytes_and_keeps_the_others(tokenizer):
    ids = tokenizer.encode("界界界")[2:-1]
    assert spell(tokenizer, ids) == "<0x8C>界<0xE7><0x95>"
    assert shown(fim_view(tokenizer, [Segment("plain", ids)])) == "<0x8C>界<0xE7><0x95>"


def test_an_excerpt_ends_with_a_whole_character(tokenizer, tmp_path):
    ids = tokenizer.encode("界" * 50)
    assert [len(first_tokens(tokenizer, ids, count)) for count in (3, 4, 999)] == [3, 6, 150]
    tokenizer.save_pretrained(tmp_path)
    (source := tmp_path / "text.txt").write_text("界" * 50, "utf-8")
    shards = fl.convert(source, out=tmp_path / "shards", tokenizer=tmp_path, val_fraction=0)
    assert inspect(shards.path)["excerpts"] == ["界" * 34]


def test_without_a_tokenizer_the_ids_are_shown():
    assert shown(token_view(None, [7, 300])) == "7 300 "
