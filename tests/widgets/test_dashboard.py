import json
import time

import pytest

from forge_lab import ForgeError
from forge_lab.runs import Run, RunWriter
from forge_lab.widgets import dashboard
from forge_lab.widgets.dashboard import Dashboard
from forge_lab.widgets.history import MOST_POINTS, History
from forge_lab.widgets.tokens import token_view
from forge_lab.widgets.training_view import status_table

from support import edit_json, wait_until

HOSTILE = "<script>alert(1)</script> $\\frac$"


def begin(folder, name=None, step=0):
    writer = RunWriter(Run(folder))
    folder.mkdir(exist_ok=True)
    writer.begin({"job": "pretrain", "settings": {"run_name": name, "max_steps": 100}, "data": {}}, step)
    return writer


def row(step):
    return {
        "step": step,
        "loss": 9 / step,
        "lr": 0.1,
        "grad_norm": 2,
        "tok_per_sec": 50,
        "elapsed_s": 3 * step,
    }


def refreshed(folder):
    history = History(Run(folder))
    history.refresh()
    return history


def test_the_widgets_change_while_the_cell_is_busy(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(dashboard, "display", lambda widget, **_: shown.append(widget))
    monkeypatch.setattr(dashboard, "DRAWING_SHARE", 1)
    with Dashboard(tmp_path / "run"):
        table, image = shown
        empty = bytes(image.value)
        writer = begin(tmp_path / "run")
        with writer.alive(step=4):
            writer.log(row(4))
            wait_until(lambda: "2.250" in table.value and bytes(image.value) != empty)
    assert bytes(image.value).startswith(b"\x89PNG")


def test_runs_are_overlaid_on_labelled_axes(tmp_path):
    for name, steps in (("a", [1, 2, 3]), ("b", [5, 9])):
        writer = begin(tmp_path / name)
        for step in steps:
            writer.log(row(step) | {"vram_gb": 1.5})
        writer.log({"step": steps[-1], "val_loss": 7})
    panels = {axes.get_ylabel(): axes for axes in Dashboard(tmp_path / "a", tmp_path / "b").figure().axes}
    drawn = {label: [list(line.get_ydata()) for line in axes.lines] for label, axes in panels.items()}
    assert drawn == {
        "loss (nats / token)": [[9, 4.5, 3], [7], [1.8, 1], [7]],
        "learning rate": [[0.1] * 3, [0.1] * 2],
        "gradient norm": [[2] * 3, [2] * 2],
        "tokens / s": [[50] * 3, [50] * 2],
        "GPU (GB)": [[1.5] * 3, [1.5] * 2],
    }


def test_time_left_follows_the_pace_and_a_silent_run_is_dead(tmp_path):
    writer = begin(tmp_path)
    with writer.alive(step=20):
        writer.log(row(10))
        writer.log(row(20))
        assert "0:04:00" in status_table([refreshed(tmp_path)]).html()
    edit_json(writer.run.status_path, heartbeat=time.time() - 120)
    assert refreshed(tmp_path).status["state"] == "dead"


def test_a_half_written_row_is_read_once_it_is_whole(tmp_path):
    line, history = json.dumps(row(1)) + "\n", History(begin(tmp_path).run)
    for piece, expected in ((line[:9], []), (line[9:-1], []), ("\n", [1])):
        with history.run.log_path.open("a") as log:
            log.write(piece)
        history.refresh()
        assert history.train.points("loss")[0] == expected


def test_a_resumed_run_replaces_the_rows_that_it_repeats(tmp_path):
    history = History(Run(tmp_path))
    for start, steps in ((0, [1, 2, 3]), (1, [2, 3, 4, 5])):
        writer = begin(tmp_path, step=start)
        with writer.alive(step=start):
            for step in steps:
                writer.log(row(step))
        history.refresh()
    assert history.train.points("loss")[0] == [1, 2, 3, 4, 5]


def test_a_long_log_is_thinned_but_keeps_its_ends(tmp_path):
    begin(tmp_path).run.log_path.write_text(
        "".join(json.dumps(row(step)) + "\n" for step in range(1, 30_001))
    )
    steps, _ = refreshed(tmp_path).train.points("loss")
    assert (steps[0], steps[-1]) == (1, 30_000)
    assert MOST_POINTS / 2 <= len(steps) <= MOST_POINTS + 1


def test_users_text_stays_text(tmp_path, shards):
    begin(tmp_path, HOSTILE).log(row(1))
    assert "&lt;script&gt;" in status_table([refreshed(tmp_path)]).html()
    Dashboard(tmp_path).figure().savefig(tmp_path / "drawn.png")  # would raise if the name were typeset
    view = token_view(shards.tokenizer, shards.tokenizer.encode(HOSTILE)).data
    assert "&lt;" in view and "><</span>" not in view


def test_a_snapshot_of_no_run_is_refused(tmp_path):
    with pytest.raises(ForgeError, match="holds no run"):
        Dashboard(tmp_path / "typo").snapshot()
