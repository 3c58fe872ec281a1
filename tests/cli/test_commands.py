import json
import os
import pty
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forge_lab.models import Transformer
from forge_lab.recipes import pretrain
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run, checkpoint_step
from forge_lab.settings import PretrainSettings

from support import COMMAND, losses, start, wait_until

QUICK = ["--config", "tiny", "--context", 16, "--batch_size", 2, "--grad-accum", 1, "--log_every", 1]
QUICK += ["--val_examples", 4, "--warmup_steps", 2, "--schedule_steps", 100, "--device", "cpu"]


def test_from_text_to_a_model_that_transformers_loads(cli, tmp_path):
    text, shards, run = tmp_path / "text", tmp_path / "shards", tmp_path / "run"
    text.mkdir()
    for number in range(10):
        (text / f"{number}.txt").write_text(
            f"{number}: " + "the quick brown fox jumps over the lazy dog. " * 9
        )
    assert "10 documents" in cli("convert", text, "--out", shards)
    report = json.loads(cli("inspect", shards, "--json", "--rows", 99))
    assert report["documents"] == len(report["rows"]) == 10
    assert report["tokens"] == sum(len(row["labels"]) for row in report["rows"])

    assert "Finished at step 40" in cli(
        "pretrain", "--run_dir", run, "--data_dir", shards, "--max_steps", 40, *QUICK
    )
    written = cli("generate", run, "--prompt", " the quick brown", "--gen_length", 6)
    assert written == " the quick brown fox jumps over the lazy dog\n"

    checkpoint = Run(run).latest_checkpoint()
    theirs = AutoModelForCausalLM.from_pretrained(checkpoint)
    ids = AutoTokenizer.from_pretrained(checkpoint)("the lazy fox", return_tensors="pt").input_ids
    assert theirs.config.vocab_size == report["vocab_size"]
    torch.testing.assert_close(
        Transformer.from_pretrained(checkpoint)(ids), theirs(ids).logits, atol=1e-4, rtol=0
    )


def test_resume_needs_only_the_run_dir_and_the_shards_may_move(cli, shards, tmp_path):
    moved = shutil.copytree(shards.path, tmp_path / "moved")
    cli("pretrain", "--run_dir", tmp_path / "whole", "--data_dir", shards.path, "--max_steps", 6, *QUICK)
    cli("pretrain", "--run_dir", tmp_path / "parts", "--data_dir", shards.path, "--max_steps", 2, *QUICK)
    cli("pretrain", "--run_dir", tmp_path / "parts", "--resume", "--max_steps", 4, "--device", "cpu")
    cli(
        "pretrain",
        "--run_dir",
        tmp_path / "parts",
        "--extra_steps",
        2,
        "--data_dir",
        moved,
        "--device",
        "cpu",
    )
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    refusal = cli("pretrain", "--run_dir", tmp_path / "parts", "--resume", "--config", "100M", status=1)
    assert "config: was tiny, now 100M" in refusal


def test_generate_fills_a_hole_only_with_a_model_that_learnt_to(cli, shards, tmp_path):
    for name, flags in (("fim", ["--fim_rate", 1]), ("plain", []), ("masked", ["--objective", "diffusion"])):
        cli(
            "pretrain",
            "--run_dir",
            tmp_path / name,
            "--data_dir",
            shards.path,
            "--max_steps",
            1,
            *flags,
            *QUICK,
        )
    hole = ["--prompt", "x = ", "--suffix", " + 1", "--gen_length", 3, "--temperature", 1]
    middle = json.loads(cli("generate", tmp_path / "fim", *hole, "--json"))["text"]
    assert middle and cli("generate", tmp_path / "fim", *hole) == f"x = {middle} + 1\n"
    assert "fim_rate above 0" in cli("generate", tmp_path / "plain", *hole, status=1)
    assert "write <|mask|>" in cli("generate", tmp_path / "masked", *hole, status=1)
    filled = cli("generate", tmp_path / "masked", "--prompt", "x = <|mask|> + 1", "--gen_length", 0)
    assert filled.startswith("x = ") and filled.count(" + 1") == 1 and "<|mask|>" not in filled


def test_synthetic_data_needs_no_shards_and_gives_no_text(cli, tmp_path):
    cli("pretrain", "--run_dir", tmp_path, "--synthetic", "--recipe", "classic", "--max_steps", 15, *QUICK)
    first, last = (row["val_loss"] for row in Run(tmp_path).rows("val_loss"))
    assert last < first - 0.3
    result = json.loads(cli("generate", tmp_path, "--prompt_ids", "1,2,3", "--gen_length", 4, "--json"))
    assert (len(result["tokens"]), result["forward_passes"], "text" in result) == (4, 4, False)
    assert "no tokenizer" in cli("generate", tmp_path, "--prompt", "a", status=1)


def test_the_gpu_preset_trains_the_100m_model(shards, tmp_path):
    """The run has few tokens in a step, so that a CPU can do it."""
    chosen = {"context": 8, "batch_size": 1, "grad_accum": 1, "max_steps": 1, "val_examples": 1}
    settings = pretrain.resolve(PretrainSettings(data_dir=shards.path, **chosen), Workspace(tmp_path, "gpu"))
    checkpoint = pretrain.pretrain(settings).checkpoint
    config = json.loads((checkpoint / "config.json").read_text())
    shutil.rmtree(checkpoint)
    assert (config["hidden_size"], config["num_hidden_layers"], config["vocab_size"]) == (768, 12, 400)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert missing --out out", "'missing' is not a file or a folder"),
        ("inspect missing", "does not exist. Make shards with"),
        ("inspect .", "holds neither shards nor text"),
        ("pretrain --synthetic", "There is no run_dir"),
        ("pretrain --run_dir run", "There is no data_dir"),
        ("pretrain --run_dir run --data_dir missing", "does not exist"),
        ("pretrain --run_dir run --max_step 5", "Did you mean --max_steps?"),
        ("pretrain --run_dir run --max_lr fast", "max_lr cannot be 'fast'"),
        ("pretrain --run_dir run --synthetic --min_lr 1", "is above max_lr"),
        ("pretrain --run_dir run --synthetic --batch_size 1e7 --device cpu", "does not fit"),
        ("pretrain --run_dir run --synthetic --extra_steps 1", "holds no run to extend"),
        ("pretrain --run_dir run --synthetic --data_dir shards", "not both"),
        ("generate missing --prompt a", "missing is not a folder"),
        ("generate /dev/null --prompt a", "/dev/null is not a folder"),
        ("eval /dev/null/model", "/dev/null/model is not a folder"),
        ("generate . --prompt a", "config.json is missing"),
        ("doctor --kfd_nodes missing", "missing"),
        ("run 99", "neither a file nor a notebook's number"),
        ("run 04 -f missing.yaml", "missing.yaml"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    printed = cli(*arguments.split(), status=1)
    assert message in printed
    assert printed.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_doctor_reads_another_machines_topology(cli, fixtures):
    gpus = json.loads(cli("doctor", "--json", "--kfd_nodes", fixtures / "kfd" / "mi210"))["amd_gpus"]
    assert gpus == [{"gfx": "gfx90a", "compute_units": 104, "wavefront": 64, "peak_bf16_tflops": 181}] * 8


def test_ctrl_c_saves_and_a_second_trainer_is_refused(cli, shards, tmp_path):
    arguments = ["pretrain", "--run_dir", tmp_path, "--data_dir", shards.path, *QUICK]
    with start(*arguments) as process:
        wait_until(lambda: len(losses(tmp_path)) > 2, process)
        assert "Another process is writing" in cli(*arguments, "--resume", status=1)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == 130 and "Stopped at step" in printed and "Traceback" not in printed
    assert checkpoint_step(Run(tmp_path).latest_checkpoint()) == max(losses(tmp_path))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_of_the_job_saves(tmp_path, number):
    with start("pretrain", "--run_dir", tmp_path, "--synthetic", *QUICK) as process:
        wait_until(lambda: len(losses(tmp_path)) > 4, process)
        workers = psutil.Process(process.pid).children() if number == signal.SIGTERM else []
        for target in (*workers, process):
            target.send_signal(number)
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == 143 and "Traceback" not in printed
    assert checkpoint_step(Run(tmp_path).latest_checkpoint()) == max(losses(tmp_path))
    assert not any(worker.is_running() for worker in workers)


def test_a_terminal_shows_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "pretrain", "--run_dir", tmp_path, "--synthetic", "--max_steps", 3, *QUICK]
    with subprocess.Popen(
        list(map(str, arguments)), stderr=theirs, env=os.environ | {"TQDM_NCOLS": "100", "TQDM_NROWS": "24"}
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux raises this when the other end is closed
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    assert b"3/3" in shown and b"loss=" in shown


def test_init_copies_the_notebooks_over_nothing(cli, tmp_path):
    (tmp_path / "04_sllm_pretraining.ipynb").write_text("mine")
    assert "kept your" in cli("init", tmp_path)
    assert (tmp_path / "04_sllm_pretraining.ipynb").read_text() == "mine"
    assert json.loads((tmp_path / "02_shard_conversion.ipynb").read_text())["cells"]
