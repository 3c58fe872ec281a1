import base64
import io
import json
import random
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from IPython.core.events import EventManager, available_events
from IPython.core.formatters import DisplayFormatter

from forge_lab import ForgeError
from forge_lab.run_writer import RunWriter
from forge_lab.runs import Run, name_runs_in
from forge_lab.widgets import dashboard
from forge_lab.widgets.answers import recent_answers
from forge_lab.widgets.dashboard import Dashboard, compare_runs
from forge_lab.widgets.history import MOST_POINTS, History, status_table
from forge_lab.widgets.tokens import token_view

from support import edit_json, wait_until

HOSTILE = "<script>alert(1)</script> $\\frac$"


def begin(folder, name=None, step=0, **settings):
    writer = RunWriter(Run(folder))
    folder.mkdir(parents=True, exist_ok=True)
    settings |= {"run_name": name, "max_steps": 100}
    writer.begin({"job": "pretrain", "settings": settings, "data": {}}, step)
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
    history = History(folder)
    history.refresh()
    return history


@pytest.fixture
def board():
    """Shows a dashboard, and closes it afterwards."""
    shown = []
    yield lambda *sources: shown.append(Dashboard(*sources)) or shown[-1].show() or shown[-1]
    for each in shown:
        each.close()


def sent(view, series=0):
    """The first run's rows, put together as the browser does."""
    return view.older[0][series] + json.loads(view.frame)["runs"][0]["recent"][series]


def test_every_row_is_sent_while_the_cell_is_busy_and_a_frame_stays_small(tmp_path):
    with Dashboard(tmp_path / "run") as live:
        assert "not begun" in live._view.frame
        writer = begin(tmp_path / "run")
        with writer.alive(step=0):
            for first, last in ((1, 4), (5, 500), (501, 2500)):
                for step in range(first, last + 1):
                    writer.log(row(step))
                wait_until(lambda: f">{last:,} / 100<" in live._view.frame)  # noqa: B023
                steps = [each["step"] for each in sent(live._view)]
                assert steps == sorted(set(steps)) and (steps[0], steps[-1]) == (1, last)
                assert len(steps) >= min(last, MOST_POINTS / 2) and len(live._view.frame) < 8000
    assert base64.b64decode(live._view.final[1]["image/png"]).startswith(b"\x89PNG")


def test_without_anywidget_the_table_and_the_picture_remain(tmp_path):
    begin(tmp_path / "run").log(row(4))
    script = """
import sys
sys.modules["anywidget"] = None
import ipywidgets
from forge_lab.widgets import dashboard, waiting
dashboard.display = lambda table, image: print(table.rows[0][0], image.data[1:4].decode())
waiting.WaitingSign(ipywidgets.Button())
with dashboard.Dashboard("run", stay_live=True):
    print("training")
dashboard.compare_runs(".", "run")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
    why = "This view is not live, because anywidget is not installed (`pip install anywidget`)."
    assert printed == [why, "training", "run PNG", why, "run PNG"]


def test_any_further_metric_gets_a_panel_and_what_is_no_number_is_left_out(tmp_path, board):
    writer = begin(tmp_path)
    writer.log(row(1) | {"loss_z": 0.5, "note": "text", "flag": True})
    writer.log({"step": 1, "val_loss": 3, "val_loss_code": 2, HOSTILE: 7})
    with writer.run.log_path.open("a") as log:
        log.write('{"step": 2, "own": 1, "bad": NaN}\n')
    live = board(tmp_path)
    frame = json.loads(live._view.frame, parse_constant=pytest.fail)
    further = ["loss_z", "val_loss_code", HOSTILE, "own"]
    assert [key for key, _ in frame["panels"]] == ["loss", "lr", "grad_norm", "tok_per_sec", *further]
    assert [axes.get_ylabel() for axes in live.figure().axes][4:] == further
    assert "9.000" in frame["table"]


def test_a_run_that_compiles_says_so(tmp_path):
    with begin(tmp_path).alive(step=0, compiling=True):
        assert status_table([refreshed(tmp_path)]).rows[0][1] == "compiling"


def test_a_name_works_like_a_folder_and_no_run_is_said_with_the_whole_path(tmp_path, monkeypatch, board):
    monkeypatch.chdir(tmp_path)
    name_runs_in(tmp_path / "runs")
    live = board("lr 1/2")
    assert f"{tmp_path / 'lr 1/2'} holds no run" in live._view.frame and ">new<" not in live._view.frame
    (tmp_path / "runs").mkdir()
    begin(tmp_path / "runs" / "any", "lr 1/2").log(row(4))
    wait_until(lambda: "2.250" in live._view.frame)


@pytest.fixture
def compare():
    """Calls `compare_runs` and returns its view. Ends the threads afterwards."""

    def call(*arguments):
        before = set(dashboard._shown)
        compare_runs(*arguments)
        [live] = dashboard._shown - before
        return live._view

    yield call
    dashboard._halt_all()


def tick(view, *paths):
    """Returns the label and colour of each run, once the view shows these."""
    view.ticked = list(map(str, paths))
    [live] = (each for each in dashboard._shown if each._view is view)
    live._refresh()
    live._update_still()
    return [(run["name"], run["colour"]) for run in json.loads(view.frame)["runs"]]


def end(folder, losses):
    """Write a finished run that was validated at its first and last steps."""
    with (writer := begin(folder)).alive(step=len(losses)):
        for step, loss in enumerate(losses, 1):
            writer.log(row(step) | {"loss": loss})
            if step in (1, len(losses)):
                writer.log({"step": step, "val_loss": loss})
        writer.status["state"] = "finished"
    return folder


def test_a_ticked_run_keeps_its_colour_and_namesakes_are_told_apart(tmp_path, compare):
    a, b, c = (tmp_path / name / "qat" for name in "abc")
    for folder in (a, b, c):
        begin(folder, HOSTILE if folder is c else None).log(row(1))
    view = compare(tmp_path, b)
    blue, orange, green = ("b/qat", "#1f77b4"), ("a/qat", "#ff7f0e"), (HOSTILE, "#2ca02c")
    assert tick(view, b) == [blue] and "<script>" not in view.still["text/html"]
    assert tick(view, a, b, c) == [orange, blue, green]
    assert tick(view, c, a) == [green, orange]
    assert tick(view) == [] and "image/png" not in view.still


def test_fifty_runs_of_one_name_differ_in_label_and_style(tmp_path):
    folders = [end(tmp_path / f"seed{seed}", [3, 2]) for seed in range(50)]
    for folder in folders:
        edit_json(folder / "run.json", settings={"run_name": "same"})
    figure = Dashboard(folders).figure()
    [legend] = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == [f"same (seed{seed})" for seed in range(50)]
    styles = [(line.get_color(), str(line._unscaled_dash_pattern)) for line in figure.axes[0].lines[::2]]
    assert len(set(styles)) == 50 and len({colour for colour, _ in styles[:20]}) == 20


def test_two_lists_follow_a_run_that_stops_and_show_its_state_once(tmp_path, compare):
    with (writer := begin(tmp_path / "a")).alive(step=1):
        writer.log(row(1))
        views = [compare(tmp_path, tmp_path / "a"), compare(tmp_path)]
        assert [view.choices["rows"][0]["cells"][1] for view in views] == ["running"] * 2
        assert "running" not in json.loads(views[0].frame)["table"]
        writer.status["state"] = "stopped"
    begin(tmp_path / "later")
    for view in views:
        wait_until(lambda: "a | stopped" in view.still["text/plain"] and len(view.choices["rows"]) == 2)  # noqa: B023
        assert view.choices["rows"][0]["cells"][1] == "stopped"
    assert base64.b64decode(views[0].still["image/png"]).startswith(b"\x89PNG")


def test_running_a_cell_again_ends_only_its_own_views(tmp_path, compare, monkeypatch):
    shell = SimpleNamespace(events=EventManager(None, available_events))
    monkeypatch.setattr(dashboard, "get_ipython", lambda: shell)
    for cell in ("one", "one", "two"):
        shell.parent_header = {"metadata": {"cellId": cell}}
        compare(tmp_path)
    threads = [(live._cell_id, live._thread) for live in dashboard._shown]
    shell.events.trigger("pre_run_cell", SimpleNamespace(cell_id="one"))
    assert [cell for cell, thread in threads if thread.is_alive()] == ["two"]


def test_ticking_a_damaged_run_says_what_is_wrong(tmp_path, compare):
    begin(tmp_path / "a").run.record_path.write_text("{")
    tick(view := compare(tmp_path), tmp_path / "a")
    assert "run.json" in json.loads(view.frame)["table"]


def test_a_diverged_run_is_marked_and_gets_a_log_axis(tmp_path, board):
    good, bad = end(tmp_path / "good", [8, 5, 3]), end(tmp_path / "bad", [8, 40, 326])
    table = status_table([refreshed(good), refreshed(bad)])
    assert [row[1] for row in table.rows] == ["finished", "diverged"]
    assert table.notes == ["bad: its loss blew up. Start a new run with a lower max_lr or a longer warm-up."]
    for runs, scale, logs in (([good], "linear", []), ([good, bad], "log", ["loss", "grad_norm"])):
        live = board(runs)
        assert live.figure().axes[0].get_yscale() == scale and json.loads(live._view.frame)["logs"] == logs


@pytest.mark.parametrize("at_once", [500, 60_000], ids=["followed", "skimmed"])
def test_spikes_survive_thinning(tmp_path, at_once):
    spikes = {
        7_777: {"loss": 326.0},
        23_457: {"loss": 3.5},
        31_111: {"grad_norm": 1e22},
        41_113: {"loss": 0.5},
    }
    noise, history = random.Random(0), History(begin(tmp_path).run.path)
    for first in range(1, 60_001, at_once):
        with history.run.log_path.open("a") as log:
            for step in range(first, first + at_once):
                usual = {"step": step, "loss": noise.uniform(3, 3.2), "grad_norm": noise.random()}
                print(json.dumps(usual | spikes.get(step, {})), file=log)
                if step % 10 == 0:
                    print(json.dumps({"step": step, "val_loss": 9 if step == 12_340 else 3}), file=log)
        history.refresh()
    kept = {row["step"]: row for row in history.train.rows()}
    assert all(spike.items() <= kept[step].items() for step, spike in spikes.items())
    assert len(kept) <= MOST_POINTS + 1 and list(kept) == sorted(kept)
    assert (12_340, 9) in zip(*history.val.points("val_loss"), strict=True)


def test_a_dashboard_takes_lists_and_shows_itself_as_a_cells_last_line(tmp_path, monkeypatch):
    a, b = end(tmp_path / "a", [3, 2]), end(tmp_path / "b", [3, 1])
    shown = []
    monkeypatch.setattr(dashboard, "display", lambda data, **_: shown.append(data))
    for given in ([a, str(b)], [[a, b]], [(folder for folder in (a, b)), a]):
        live = Dashboard(*given)
        assert DisplayFormatter().format(live) == ({}, {})  # it has displayed itself
        assert [run["name"] for run in json.loads(live._view.frame)["runs"]] == ["a", "b"]
        assert "application/vnd.jupyter.widget-view+json" in shown[-2] and "image/png" in shown[-1]
        live.close()
    for wrong, message in (([], "at least one"), ([a, None], "not a NoneType")):
        with pytest.raises(ForgeError, match=message):
            Dashboard(wrong)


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


def test_a_log_that_does_not_count_tokens_can_be_plotted_against_them(tmp_path):
    writer, settings = RunWriter(Run(tmp_path)), {"batch_size": 2, "grad_accum": 3, "context": 8}
    writer.begin({"job": "pretrain", "settings": settings, "data": {}}, 0)
    writer.log(row(5))
    assert refreshed(tmp_path).train.points("tokens") == ([5], [240])


def test_a_half_written_row_is_read_once_it_is_whole(tmp_path):
    line, history = json.dumps(row(1)) + "\n", History(begin(tmp_path).run.path)
    for piece, expected in ((line[:9], []), (line[9:-1], []), ("\n", [1])):
        with history.run.log_path.open("a") as log:
            log.write(piece)
        history.refresh()
        assert history.train.points("loss")[0] == expected


def test_a_resumed_run_replaces_the_rows_that_it_repeats(tmp_path):
    history = History(tmp_path)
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


@pytest.fixture
def bytes_read(monkeypatch):
    """What is read from any log, counted beneath Python's buffers."""
    counts, opened = [], Path.open

    class Counting(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

    def open_counting(path, mode="r", *arguments, **options):
        if (path.name, mode) == ("train_log.jsonl", "rb"):
            return io.BufferedReader(Counting(path))
        return opened(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_counting)
    return counts


def test_a_million_rows_cost_what_a_thousand_do(tmp_path, monkeypatch, bytes_read):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(None) or loads(text))
    for count in (1000, 1_000_000):
        writer, validated = begin(tmp_path / str(count)), range(count // 8, count, count // 8)
        with writer.run.log_path.open("w") as log:
            for step in range(1, count + 1):
                log.write(f'{{"step": {step}, "loss": 1.5}}\n')
                if step in validated:
                    log.write(f'{{"step": {step}, "val_loss": 2}}\n')
        parsed.clear()
        history = refreshed(writer.run.path)
        assert len(parsed) < 4000
        assert history.val.points("val_loss")[0] == list(validated)

        bytes_read.clear()
        writer.log(row(count + 1))
        history.refresh()
        assert sum(bytes_read) == len(json.dumps(row(count + 1))) + 1
        steps, _ = history.train.points("loss")
        assert (steps[0], steps[-1]) == (1, count + 1) and MOST_POINTS / 2 <= len(steps) <= MOST_POINTS + 1
        assert max(b - a for a, b in pairwise(steps)) < count / 200

        bytes_read.clear()
        begin(writer.run.path, step=count - 100)
        assert sum(bytes_read) <= 2**16
        last = writer.run.log_path.stat().st_size - 99
        assert [found["step"] for found, _ in writer.run.read_log(last)][-1] == count - 100


@pytest.mark.parametrize("step", [0, 1, 1500, 3000, 4000])
def test_a_resume_keeps_exactly_the_rows_up_to_its_step(tmp_path, step):
    lines = [json.dumps(row(number)) + "\n" for number in range(1, 3001)]
    begin(tmp_path).run.log_path.write_text("".join(lines) + '{"step": 30')
    assert begin(tmp_path, step=step).run.log_path.read_text() == "".join(lines[:step])


def test_a_ternary_runs_folder_shows_its_stage_2(tmp_path):
    def legend(board):
        return [text.get_text() for text in board.figure().axes[0].get_legend().get_texts()][::2]

    first, board = begin(tmp_path, "_first"), Dashboard(tmp_path)
    with first.alive():
        first.status["state"] = "finished"
    assert legend(board) == ["_first: training"]
    second = begin(tmp_path / "stage2")
    with second.alive():
        assert legend(board) == ["_first: training", "stage2: training"]
        second.status["state"] = "finished"
    assert len(legend(board)) == 2 and len(legend(Dashboard(tmp_path))) == 1


def test_a_failure_in_this_process_shows_its_traceback_as_text(tmp_path):
    with pytest.raises(KeyError), begin(tmp_path).alive():
        raise KeyError(HOSTILE)
    shown = status_table([refreshed(tmp_path)]).html()
    assert "raise KeyError(HOSTILE)" in shown and "<script>" not in shown


def test_a_process_on_another_machine_is_judged_by_its_heartbeat(tmp_path):
    writer = begin(tmp_path)
    with writer.alive():
        elsewhere = {"host": "another", "pid": 2**22 + 1}
    edit_json(writer.run.status_path, process=elsewhere)
    assert writer.run.status()["state"] == "running"
    edit_json(writer.run.status_path, process=elsewhere | {"host": writer.status["process"]["host"]})
    assert writer.run.status()["state"] == "dead"


def test_users_text_stays_text(tmp_path, shards):
    begin(tmp_path, HOSTILE).log(row(1))
    assert "&lt;script&gt;" in status_table([refreshed(tmp_path)]).html()
    Dashboard(tmp_path).figure().savefig(tmp_path / "drawn.png")  # would raise if the name were typeset
    view = token_view(shards.tokenizer, shards.tokenizer.encode(HOSTILE)).data
    assert "&lt;" in view and "><</span>" not in view


def test_a_snapshot_of_no_run_is_refused(tmp_path):
    with pytest.raises(ForgeError, match="holds no run"):
        Dashboard(tmp_path / "typo").snapshot()


def rewarded(folder, answers=()):
    """A GRPO run of two steps with groups of three. `answers` are (prompt, answer, reward)."""
    writer = begin(folder, method="grpo", group_size=3)
    writer.log({"step": 0, "val_reward": 0.125, "val_length": 30, "val_loss": -0.125})
    for step, reward in ((1, 0.25), (2, None), (3, 0.5)):
        writer.log(row(step) | {"reward": reward, "reward_std": 0.1, "length": 20, "cut_off": 0.5})
    writer.log({"step": 3, "val_reward": 0.75, "val_length": 10, "val_loss": -0.75})
    shown = [{"prompt": p, "answer": a, "reward": r, "cut_off": r == 0, "extras": {}} for p, a, r in answers]
    if shown:
        writer.run.answers_path.write_text(json.dumps({"step": 3, "answers": shown}))
    return writer.run


def drawn_in(*folders):
    figure = Dashboard(*folders).figure()
    return {axes.get_ylabel(): [list(line.get_ydata()) for line in axes.lines] for axes in figure.axes}


def test_a_reward_is_the_main_curve_and_its_losses_are_not_shown(tmp_path):
    rewarded(tmp_path / "grpo")
    drawn = drawn_in(tmp_path / "grpo", tmp_path / "not begun")
    assert list(drawn)[:4] == ["reward", "reward's deviation", "length (tokens)", "share cut off"]
    assert drawn["reward"] == [[0.25, 0.5], [0.125, 0.75], [], []]
    assert drawn["length (tokens)"] == [[20] * 3, [30, 10]]
    assert not [title for title in drawn if "loss" in title or "val" in title]
    table = status_table([refreshed(tmp_path / "grpo")])
    assert (table.header[3:5], table.rows[0][3:5]) == (["reward", "val reward"], ["0.500", "0.750"])

    begin(tmp_path / "text").log(row(1))
    drawn = drawn_in(tmp_path / "grpo", tmp_path / "text")
    assert drawn["loss (nats / token)"] == [[], [], [9], []] and drawn["reward"] == [
        [0.25, 0.5],
        [0.125, 0.75],
    ]


def test_preferences_show_the_accuracy_and_the_margin_beside_a_loss_that_is_not_per_token(tmp_path):
    writer = begin(tmp_path, method="dpo")
    writer.log(row(9) | {"accuracy": 0.5, "margin": 0.25})
    writer.log({"step": 9, "val_loss": 0.4, "val_accuracy": 0.875, "val_margin": 2})
    assert list(drawn_in(tmp_path).items())[:3] == [
        ("loss", [[1], [0.4]]),
        ("accuracy", [[0.5], [0.875]]),
        ("margin", [[0.25], [2]]),
    ]
    table = status_table([refreshed(tmp_path)])
    assert dict(zip(table.header, table.rows[0], strict=True))["val accuracy"] == "0.875"


def test_the_best_and_worst_answers_of_the_most_unequal_groups_are_shown_as_text_and_saved(tmp_path, board):
    groups = {"equal": (1, 1, 1), "near": (0.5, None, 0.75), "far": (0.5, 0, 1)}
    run = rewarded(tmp_path, [(p, f"{HOSTILE} {r}", r) for p, rewards in groups.items() for r in rewards])
    [table] = recent_answers([refreshed(tmp_path)])
    assert table.rows == [
        ["far", "1.000", f"{HOSTILE} 1"],
        ["", "0.000", f"{HOSTILE} 0 [cut off]"],
        ["near", "0.750", f"{HOSTILE} 0.75"],
        ["", "0.500", f"{HOSTILE} 0.5"],
    ]
    live = board(tmp_path)
    assert json.loads(live._view.frame)["answers"] == table.html() and "<script>" not in table.html()
    assert table.html() in live._view.still["text/html"]
    live.close()
    assert table.html() in live._view.final[0]["text/html"]

    for damaged in ("{", '{"answers": 3}', '{"answers": [{"reward": "x"}]}'):
        run.answers_path.write_text(damaged)
        assert recent_answers([refreshed(tmp_path)]) == []


def test_skipped_answers_and_long_texts_keep_the_table_short(tmp_path):
    rewarded(tmp_path, [("x" * 999 + " Why?", "line\n" * 99, None)] * 3)
    [[prompt, reward, answer], _] = recent_answers([refreshed(tmp_path)])[0].rows
    assert (prompt, reward, answer) == ("…" + "x" * 295 + " Why?", "skipped", "line\n" * 5 + "line…")
