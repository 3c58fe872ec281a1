"""Whatever a user, a model or a machine calls something, it is shown as it is: no markup and no mathematics."""

from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
import torch
from matplotlib.text import Text

from forge_lab.decoding import denoise
from forge_lab.migration.report import Build, Diagnostic, FileReport, Patch, Report, Run
from forge_lab.settings import GenerateSettings, TrainSettings
from forge_lab.widgets.denoising import decision_map, player
from forge_lab.widgets.diff import report_view
from forge_lab.widgets.display import Table, png, settings_table
from forge_lab.widgets.tokens import coloured, token_view
from forge_lessons.diffusion import StrategyScore, score_chart, score_table
from forge_lessons.infilling import infill_view
from forge_lessons.machine import diagnosis_list, report_table, speed_chart
from forge_lessons.ternary import weight_histograms

from support import small_model

HOSTILE = '_"><script>alert(1)</script>&amp; $\\frac$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def views(shards):
    tokenizer, scores = (
        shards.tokenizer,
        [StrategyScore(name=HOSTILE, accuracy=0.5, passes=2, seconds=0.1, tokens=1)],
    )
    ids = tokenizer.encode(HOSTILE)
    [decoded] = denoise(
        small_model(mask_token_id=399, max_position_embeddings=99), [ids], GenerateSettings(gen_length=2)
    )
    measured = SimpleNamespace(rates=((1, 2.0),), detail=HOSTILE)
    report = SimpleNamespace(
        gpu=None, peak=None, cpu=HOSTILE, matmul=measured, bandwidth=measured, refusal=None
    )
    report.sections = lambda: {HOSTILE: [[HOSTILE]]}
    report.diagnoses = [SimpleNamespace(severity="error", problem=HOSTILE, fix=HOSTILE)]
    return SimpleNamespace(
        pages=[
            Table([HOSTILE], [[HOSTILE]], [HOSTILE], [HOSTILE]).html(),
            settings_table(TrainSettings(run_name=HOSTILE)).html(),
            score_table(scores).html(),
            token_view(tokenizer, ids).data,
            coloured([(HOSTILE, "none", HOSTILE)], {HOSTILE: "none"}),
            infill_view(HOSTILE, HOSTILE, HOSTILE).data,
            player(decoded, ids, tokenizer).data,
            report_table(report, HOSTILE).data,
            diagnosis_list(report).data,
        ],
        figures=[
            score_chart(scores),
            decision_map({HOSTILE: decoded}),
            weight_histograms({HOSTILE: torch.ones(4, 4)}, [1]),
            speed_chart(report),
        ],
    )


def test_in_html(views):
    for html in views.pages:
        page = Page(html)
        assert HOSTILE in page.text and "script" not in dict(page.tags), html
        assert "mathjax_ignore" in page.tags[0][1]["class"], html


def test_a_migrations_causes_builds_runs_and_every_patch_are_shown():
    patches = [Patch("k.hip", HOSTILE, f"-old\n+{HOSTILE}\n", True), Patch("k.hip", "why", "+idea\n", False)]
    file = FileReport(
        "k.cu", "k.hip", diagnostics=[Diagnostic("k.hip", 3, "error", HOSTILE)], patches=patches
    )
    build, run = (
        Build("Makefile", "failed", "no target", HOSTILE),
        Run("k.hip", "a GPU", "runs", "exit 0", "42"),
    )
    report = Report("gfx942", None, [file], [build], [run])
    page = Page(report_view(report, diffs=0).data)
    assert page.text.startswith(f"Summary by cause\n{report.causes()[0]}") and "script" not in dict(page.tags)
    for text in (str(build), str(run), f"applied. Review it. The problem: {HOSTILE}\n-old\n+{HOSTILE}"):
        assert text in page.text
    assert "not applied. The problem: why\n+idea" in page.text


def test_in_plots(views):
    for figure in views.figures:
        png(figure)  # would raise if the name were typeset
        assert any(HOSTILE in text.get_text() for text in figure.findobj(Text))
