import csv
import re
import shutil

import nbformat
import numpy as np
import pytest
from matplotlib.image import imread

from forge_lab.launch.notebooks import find_notebooks
from forge_lab.run_writer import RunWriter
from forge_lab.runs import ALIVE, Run, checkpoint_step
from forge_lab.storage import write_json
from forge_lab.widgets.history import MOST_POINTS, Thinned
from forge_lab.widgets.live import RECENT_ROWS

from support import losses, outputs, wait_until

expect = pytest.importorskip("playwright.sync_api").expect
HOSTILE = "<img src=x onerror='window.ran=1'><script>window.ran=1</script> $x^2$"


def run_cells(lab, name, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), lab.root / name)
    panel = lab.open(name)
    lab.command("notebook:run-all-cells")
    return panel


def assert_text_stayed_text(lab, panel):
    assert lab.page.evaluate("window.ran") is None
    assert not panel.locator(".jp-OutputArea").locator("mjx-container, img[src=x]").count()


@pytest.fixture
def run(lab):
    yield (run := Run(lab.root / "run"))
    if run.status()["state"] in ALIVE:
        run.request_stop()


def follow(view):
    """The step in the table, the last step of the loss's curve, and its number of points, all at one moment."""
    return view.evaluate(
        """view => {
          const curve = view.querySelector('[data-metric=loss] [data-last-step]');
          const table = parseInt(view.querySelector('.forge-table tbody tr').cells[2].textContent);
          return [table, Number(curve?.dataset.lastStep ?? 0), curve?.points.length ?? 0];
        }"""
    )


def points_up_to(run, step):
    """One point a step. Past `MOST_POINTS`, those that thinning keeps."""
    if step <= MOST_POINTS:
        return step
    series = Thinned()
    for row in run.rows("loss")[:step]:
        series.add(row)
    return len(series.rows())


def train_04(lab, shards, name, run_dir):
    """Runs a copy of notebook 04, which trains until it is stopped. Returns its panel."""
    panel = lab.open(shutil.copy(find_notebooks(["04"])[0], lab.root / name).name)
    lab.set_parameters(preset="smoke", max_steps=None, num_workers=0, gen_length=4, fim_rate=0, log_every=1)
    lab.set_parameters(
        prompt="a", context=8, batch_size=1, depth=1, recipe="classic", optimizer="adamw", val_examples=2
    )
    lab.set_parameters(work_dir="work", run_dir=run_dir, data_dir=str(shards.path), run_name=HOSTILE)
    lab.command("notebook:run-all-cells")
    return panel


def test_the_curve_goes_on_after_a_reload_while_04_trains_in_the_kernel(lab, shards):
    panel = train_04(lab, shards, "reloaded.ipynb", "reloaded")
    training = lab.page.locator(".jp-NotebookPanel:visible .jp-CodeCell", has_text="result = lab.train(")
    view, run = training.locator(".forge-dashboard"), Run(lab.root / "reloaded")
    expect(panel.get_by_role("cell", name="running")).to_be_visible()
    for is_saved in (False, True):  # at first, the notebook on disk has no output
        if is_saved:
            lab.save()
        lab.reload()
        expect(view.get_by_role("cell", name="running")).to_be_visible()
        step = max(losses(run.path), default=0)
        wait_until(lambda: follow(view)[1] > step)  # noqa: B023
        assert run.status()["state"] == "running" and not run.launch()
        expect(training.locator(".forge-still")).to_be_hidden()

    lab.command("notebook:interrupt-kernel")
    expect(training.locator(".jp-RenderedImage img")).to_be_visible()
    expect(training.get_by_role("cell", name="stopped")).to_be_visible()
    lab.shut_down_kernel()


def test_04_is_live_saves_on_interrupt_and_detached_keeps_its_picture_after_a_reload(lab, run, shards):
    panel = train_04(lab, shards, "04.ipynb", "run")
    training = panel.locator(".jp-CodeCell", has_text="result = lab.train(")
    expect(training.get_by_role("cell", name="running")).to_be_visible()
    seen = set()

    def keeps_up():
        table, curve, points = follow(training.locator(".forge-dashboard"))
        assert table - 1 <= curve  # the trainer counts a step just before it logs it
        assert points == points_up_to(run, curve)
        seen.add(curve)
        return curve > 2 * RECENT_ROWS and len(seen) > 5

    wait_until(keeps_up)
    assert lab.page.evaluate("window.slowedScripts")
    expect(training.locator(".jp-InputPrompt")).to_have_text("[*]:")
    expect(training.locator(".forge-still")).to_be_hidden()

    lab.command("notebook:interrupt-kernel")
    expect(panel.get_by_text("the cells below have not run")).to_be_attached()
    expect(panel.locator(".jp-InputPrompt", has_text="[*]")).to_have_count(0)
    assert not panel.get_by_text("─── sample 1 ───").count() and not list(lab.root.glob("work/runs/*/*"))
    saved = checkpoint_step(run.latest_checkpoint())
    assert saved == max(losses(run.path))
    expect(panel.get_by_text(f"Stopped at step {saved},")).to_be_attached()
    expect(training.get_by_role("cell", name=HOSTILE)).to_be_visible()
    expect(training.locator(".jp-RenderedImage img")).to_be_visible()
    assert_text_stayed_text(lab, panel)

    lab.set_parameters(detach=True)
    lab.command("notebook:run-all-cells")
    expect(training.get_by_text("no result yet")).to_be_visible()
    panel = lab.save_and_reload("04.ipynb")
    training = panel.locator(".jp-CodeCell", has_text="result = lab.train(")
    training.get_by_role("button", name=f"Stop {HOSTILE}").click()
    expect(training.locator(".jp-RenderedImage img")).to_be_visible()
    lab.save()
    last = checkpoint_step(run.latest_checkpoint())
    kept = [output["data"] for output in outputs(lab.root / "04.ipynb") if "data" in output]
    assert (
        last > saved
        and "image/png" in kept[-1]
        and f"stopped | {last:,} |" in "".join(kept[-2]["text/plain"])
    )
    assert_text_stayed_text(lab, panel)
    lab.shut_down_kernel()


def test_ticked_runs_are_overlaid_the_controls_work_and_a_restart_ends_the_view(lab):
    for name, scale in (("a", 1), ("b", 2)):
        (folder := lab.root / "sweep" / name).mkdir(parents=True)
        writer = RunWriter(Run(folder))
        writer.begin({"job": "pretrain", "settings": {"run_name": name + HOSTILE}, "data": {}}, 0)
        for step in (1, 2, 3):
            writer.log({"step": step, "loss": scale * 10**step, "tokens": 1000 * step**2, HOSTILE: 1})
    source = "from forge_lab.widgets.dashboard import compare_runs\ncompare_runs('sweep', 'sweep/a')"
    panel = run_cells(lab, "compare.ipynb", source)
    chart = panel.locator("[data-metric=loss]")

    def middle():
        """How far along its x and y ranges the first curve's second point lies."""
        points = chart.locator("[data-last-step]").first.get_attribute("points").split()
        first, second, third = (np.array(point.split(","), float) for point in points)
        return list((second - first) / (third - first))

    assert middle() == pytest.approx(
        [1 / 2, 1 / 2], abs=0.01
    )  # the loss blows up, so its axis is logarithmic
    panel.get_by_label("log scale").uncheck()
    assert middle() == pytest.approx([1 / 2, 90 / 990], abs=0.01)
    panel.get_by_label("log scale").check()
    panel.get_by_label("x axis").select_option("tokens")
    assert middle() == pytest.approx([3 / 8, 1 / 2], abs=0.01)
    panel.get_by_role("checkbox", name="b (b").check()
    expect(chart.locator("[data-last-step]")).to_have_count(2)
    panel.get_by_label("smoothing").fill("0.5")
    chart.locator(".forge-plot").hover()
    expect(chart.get_by_role("tooltip")).to_contain_text(f"b{HOSTILE}: 200 (smoothed 140) at step 2, 4000")
    expect(panel.locator(".forge-title").last).to_have_text(HOSTILE)
    assert_text_stayed_text(lab, panel)

    lab.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(panel.get_by_text("no longer live")).to_be_visible()
    expect(panel.locator(".forge-table")).to_be_hidden()
    lab.shut_down_kernel()


def test_the_list_sorts_downloads_stays_live_twice_and_is_saved_with_its_picture(lab):
    runs = {"=1+1": (10.5, 3e-4), "b": (9.25, 1e-3), "c": (None, 5e-5), "d": (2.0, 0.02)}
    for name, (loss, rate) in runs.items():
        (folder := lab.root / "sorted" / name).mkdir(parents=True)
        writer = RunWriter(Run(folder))
        writer.begin({"job": "pretrain", "settings": {"max_lr": rate}, "data": {}}, 0)
        writer.log({"step": 1200, "loss": 3, "val_loss": loss})
    source = "from forge_lab.widgets import compare_runs\ncompare_runs('sorted')"
    panel = run_cells(lab, "sorted.ipynb", source, source)
    view = panel.locator(".jp-CodeCell").first.locator(".forge-dashboard")
    expect(panel.locator(".forge-dashboard")).to_have_count(2)
    for column, order in (
        ("settings that differ", ["c", "=1+1", "b", "d"]),
        ("best val loss", ["d", "b", "=1+1", "c"]),
        ("best val loss", ["=1+1", "b", "d", "c"]),
    ):
        view.get_by_role("button", name=column).click()
        expect(view.locator(".forge-choices td:nth-child(2)")).to_have_text(order)

    def download(what):
        with lab.page.expect_download() as started:
            view.get_by_role("button", name=f"Download {what}").click()
        return started.value.path()

    rows = csv.DictReader(download("table").read_text().splitlines())
    assert [(row["run"], row["steps"], row["best val loss"]) for row in rows] == [
        ("'=1+1", "1200", "10.5"),
        ("b", "1200", "9.25"),
        ("d", "1200", "2.0"),
        ("c", "1200", ""),
    ]
    for name in ("d", "b"):
        view.get_by_role("checkbox", name=name, exact=True).check()
    expect(view.locator(".forge-legend > span")).to_have_text(["d", "b"])
    image = imread(download("figure"), "png")
    assert image.shape[1] == 11 * 200  # inches, and dots per inch
    pixels = (image[..., :3] * 255).round().reshape(-1, 3)
    blue, orange, green = (31, 119, 180), (255, 127, 14), (44, 160, 44)
    assert [(pixels == colour).all(axis=1).any() for colour in (blue, orange, green)] == [True, True, False]

    expect(panel.locator(".forge-still img")).to_be_attached()
    expect(panel.locator(".forge-still:visible, .forge-notice:visible")).to_have_count(0)
    lab.shut_down_kernel()
    panel = lab.save_and_reload("sorted.ipynb")
    expect(panel.locator(".forge-still img")).to_be_visible()
    expect(panel.get_by_role("cell", name="=1+1")).to_have_count(2)
    expect(panel.get_by_text(re.compile("model not found|Loading widget")).first).to_be_hidden()
    lab.shut_down_kernel()


def test_the_paste_box_waits_for_a_busy_kernel_and_gives_the_whole_file(lab):
    cuda = "".join(f"void call{number}() {{ }}\n" for number in range(30)) + "void f() { cudaFree(0); }\n"
    busy = "import os, time\nprint('busy')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)"
    panel = run_cells(lab, "paste.ipynb", "from forge_lab.widgets.diff import paste_box\npaste_box()", busy)
    expect(panel.locator(".jp-OutputArea").get_by_text("busy")).to_be_visible()
    expect(panel.locator(".forge-waiting")).to_be_attached()
    panel.get_by_role("button", name="Migrate").click()
    expect(panel.get_by_text(re.compile("Waiting for the kernel|The box is empty"))).to_be_visible()
    (lab.root / "go").touch()
    expect(panel.get_by_text("The box is empty")).to_be_visible()
    expect(panel.get_by_text("Waiting for the kernel")).to_have_count(0)

    panel.get_by_placeholder("Paste CUDA here").fill(cuda)
    panel.get_by_label("file name").fill("kernel")
    panel.get_by_role("button", name="Migrate").click()
    with lab.page.expect_download() as download:
        panel.get_by_role("link", name="Download kernel.hip").click()
    ported = download.value.path().read_text()
    assert ported.endswith(cuda.replace("cudaFree", "hipFree"))
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    panel.get_by_role("button", name="Copy", exact=True).click()
    expect(panel.get_by_role("button", name="Copied")).to_be_visible()
    assert lab.page.evaluate("navigator.clipboard.readText()") == ported
    line = panel.get_by_role("cell", name="void call15() { }", exact=True).first
    expect(line).to_be_hidden()
    panel.get_by_text("unchanged lines").click()
    expect(line).to_be_visible()
    lab.shut_down_kernel()


def test_a_fim_slider_moves_the_parts_and_the_diffusion_steps_play(lab, shards):
    panel = run_cells(
        lab,
        "widgets.ipynb",
        f"""
from forge_lab.data.shards import Shards
from forge_lab.settings import FimSettings, GenerateSettings
from forge_lessons.infilling import fim_explorer
tokenizer = Shards({str(shards.path)!r}).tokenizer
ids = tokenizer.encode({HOSTILE!r})
fim_explorer(tokenizer, [*ids, tokenizer.eos_id], FimSettings(fim_rate=0))""",
        """
from forge_lab.decoding import denoise
from forge_lab.models import Transformer, named_config
from forge_lab.widgets.denoising import player
model = Transformer(named_config("tiny", vocab_size=401, mask_token_id=400))
player(denoise(model, [ids], GenerateSettings(gen_length=4, block_length=4))[0], ids, tokenizer)""",
    )
    expect(panel.locator("span[title=plain]")).to_contain_text(HOSTILE)
    panel.locator(".noUi-handle").first.press("End")
    expect(panel.locator("span[title=middle]")).to_be_attached()

    player = panel.locator(".forge-player")
    expect(player).to_contain_text(HOSTILE)
    tokens = player.locator("span[title^=pass]")

    def shown():
        return tokens.evaluate_all("all => all.filter(one => getComputedStyle(one).opacity == 1).length")

    assert shown() == 4
    player.get_by_role("slider").fill("1")
    assert shown() == 1
    player.get_by_role("button", name="Play").click()
    expect(player.locator("output")).to_have_text("4")
    assert shown() == 4
    assert_text_stayed_text(lab, panel)


def test_the_chat_box_shows_the_models_answers_and_starts_afresh(lab, shards):
    panel = run_cells(
        lab,
        "chat.ipynb",
        f"""
from forge_lab.data.shards import Shards
from forge_lab.models import Transformer, named_config
from forge_lab.recipes.chat import Chat
from forge_lab.settings import ChatSettings
from forge_lab.widgets.chat import ChatBox
model = Transformer(named_config("tiny", vocab_size=400))
ChatBox(Chat(model, Shards({str(shards.path)!r}).tokenizer, ChatSettings(gen_length=4)))""",
    )
    output, field = panel.locator(".jp-OutputArea"), panel.get_by_placeholder("Your message")
    for turn in (1, 2):
        field.fill(HOSTILE)
        panel.get_by_role("button", name="Send").click()
        expect(output.get_by_text("The answer was cut at gen_length.")).to_have_count(turn)
        expect(output.locator(".mathjax_ignore div", has_text=HOSTILE)).to_have_count(turn)
        expect(output.locator("div[style*=monospace]")).to_have_count(turn)
        expect(field).to_have_value("")
    assert_text_stayed_text(lab, panel)
    panel.get_by_role("button", name="New chat").click()
    expect(output.locator(".mathjax_ignore div")).to_have_count(0)
    lab.shut_down_kernel()


def test_a_reward_is_the_main_curve_and_its_answers_are_live_text(lab):
    (folder := lab.root / "rewarded").mkdir()
    writer = RunWriter(Run(folder))
    writer.begin({"job": "tune", "settings": {"method": "grpo", "group_size": 2}, "data": {}}, 0)

    def take_step(step):
        writer.log({"step": step, "loss": 0, "reward": step / 4, "length": 9})
        writer.log({"step": step, "val_loss": -0.5, "val_reward": 0.5, "val_length": 8})
        answer = {"prompt": HOSTILE, "answer": f"{HOSTILE} {step}", "cut_off": False, "extras": {HOSTILE: ""}}
        write_json(
            writer.run.answers_path, {"step": step, "answers": [answer | {"reward": r} for r in (0, 1)]}
        )

    take_step(1)
    panel = run_cells(lab, "rewarded.ipynb", "from forge_lab.widgets import Dashboard\nDashboard('rewarded')")
    for step in (2, 3):
        view = panel.locator(".forge-dashboard")
        expect(view.locator(".forge-title")).to_have_text(["reward", "length (tokens)"])
        take_step(step)
        expect(view.get_by_role("cell", name=f"{HOSTILE} {step}")).to_have_count(2)
        for metric in ("reward", "length"):
            expect(view.locator(f"[data-metric={metric}] circle")).to_have_count(step)
        assert_text_stayed_text(lab, panel)
        panel = lab.save_and_reload("rewarded.ipynb")
    lab.shut_down_kernel()
