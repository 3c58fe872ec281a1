"""A work folder that is moved or copied keeps working, and names and paths mean one thing."""

import json
import shutil
from pathlib import Path

import pytest

from forge_lab.cli import main
from forge_lab.errors import ForgeError
from forge_lab.recipes.loading import absolute_source, model_folder
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.storage import atomic_folder

from support import contents, edit_json, losses, small_model, write_jsonl

STEP = ["--batch_size", 1, "--grad_accum", 1, "--val_examples", 1, "--num_workers", 0, "--log_every", 1]
STEP += ["--context", 64, "--max_steps", 1, "--device", "cpu"]
RUNS = {  # each run's command, relative to the work folder
    "pre": "pretrain --init ./base --data_dir ./text",
    "again": "pretrain --init ./pre --data_dir ./text",
    "mix": "pretrain --config ./base/config.json --mix ./text=1,./more_text=2",
    "qat": "qat --init ./pre --data_dir ./text --distill 0.5",
    "qat/stage2": "qat --stage 2 --data_dir ./labelled",
    "taught": "qat --init ./base --teacher ./again --data_dir ./text --distill 0.5",
    "random": "qat --config ./base/config.json --data_dir ./text",
    "lora": "tune --model ./base --dataset ./pairs.jsonl",
    "lora_on_run": "tune --model ./pre --dataset ./pairs.jsonl",
    "full": "tune --full --model ./pre --dataset ./pairs.jsonl",
}


def command(name, work):
    words = [word.replace("./", f"{work}/") for word in RUNS[name].split()]
    return [*words, "--run_dir", work / name.removesuffix("/stage2"), *STEP]


@pytest.fixture(scope="module")
def original(shards, tmp_path_factory):
    work = tmp_path_factory.mktemp("cloud") / "work"
    shutil.copytree(shards.path, work / "text")
    shutil.copytree(shards.path, work / "more_text")
    small_model(max_position_embeddings=64).save_pretrained(work / "base")
    shards.tokenizer.save_pretrained(work / "base")
    pairs = write_jsonl(work / "pairs.jsonl", [{"instruction": f"{n}", "output": f"{n}"} for n in range(30)])
    convert = ["convert", pairs, "--out", work / "labelled", "--tokenizer", work / "text"]
    for words in (convert, *(command(name, work) for name in RUNS)):
        assert main([str(word) for word in words]) == 0
    return work


@pytest.fixture
def copied(original, tmp_path):
    return shutil.copytree(original, tmp_path / "laptop" / "deeper" / "renamed")


@pytest.fixture
def moved(original, copied):
    away = original.rename(original.with_name("destroyed"))
    yield copied
    away.rename(original)


@pytest.mark.parametrize("name", RUNS)
def test_a_moved_run_resumes_generates_and_exports(name, moved, cli, tmp_path):
    run = moved / name
    cli("generate", run, "--prompt", "a", "--gen_length", 1)
    cli("export", run, "--out", tmp_path / "export")
    assert "Finished at step 1" in cli(*command(name, moved))
    assert "Finished at step 2" in cli(RUNS[name].split()[0], "--run_dir", run, "--extra_steps", 1)
    assert "cloud" not in Run(run).record_path.read_text()


def test_a_copy_reads_its_own_shards_and_goes_on_as_the_original_would(original, copied, cli, tmp_path):
    before = contents(original)
    cli("qat", "--run_dir", copied / "qat", "--extra_steps", 1)
    settings = Run(copied / "qat").record()["settings"]
    assert all(Path(settings[name]).is_relative_to(copied) for name in ("data_dir", "init", "teacher"))
    alone = shutil.copytree(original / "qat", tmp_path / "alone")  # it finds the rest where it was
    cli("qat", "--run_dir", alone, "--extra_steps", 1)
    assert losses(alone) == losses(copied / "qat") and contents(original) == before


@pytest.mark.parametrize("name", ["again", "taught", "full", "lora"])
def test_the_original_command_resumes_a_copy(name, original, copied, cli):
    again = [*command(name, original), "--run_dir", copied / name, "--resume", "--max_steps", 2]
    assert "Finished at step 2" in cli(*again)


@pytest.mark.parametrize("fingerprinted", [True, False])
def test_a_teacher_may_move_but_not_change(fingerprinted, copied, cli, tmp_path):
    again = ["qat", "--run_dir", copied / "taught", "--extra_steps", 1, "--teacher"]
    elsewhere = shutil.copytree(copied / "again", tmp_path / "elsewhere")
    if fingerprinted:
        shutil.rmtree(copied / "again")
    else:  # as the first release stored it
        (copied / "taught" / "teacher.json").unlink()
    assert "another teacher" in cli(*again, copied / "pre", status=1)
    assert "Finished at step 2" in cli(*again, elsewhere)


def test_a_launch_that_was_still_waiting_begins_in_the_moved_folder(original, moved, cli):
    settings = {"run_dir": str(original / "queued"), "data_dir": str(original / "text"), "max_steps": 1}
    settings |= {"init": str(original / "pre"), "batch_size": 1, "grad_accum": 1, "num_workers": 0}
    job = {"settings_class": "forge_lab.settings.qat:QatSettings", "settings": settings}
    launch = {"id": "a", "job": job, "state": "waiting", "after": str(original / "pre"), "heartbeat": 0}
    (moved / "queued").mkdir()
    (moved / "queued" / "launch.json").write_text(json.dumps(launch))
    assert "no checkpoint yet" in cli("generate", moved / "queued", "--prompt", "a", status=1)
    assert "Finished at step 1" in cli("qat", "--run_dir", moved / "queued", "--resume")
    assert Run(moved / "queued").record()["settings"]["init"] == str(moved / "pre")


def test_which_model_a_path_means(copied, cli, monkeypatch):
    cli("pretrain", "--run_dir", copied / "pre", "--extra_steps", 1)
    first, second = Run(copied / "pre").checkpoints()
    edit_json(first / "training_state.json", val_loss=0.1)
    assert model_folder(copied / "pre") == model_folder(second.parent) == model_folder(second) == second
    assert model_folder(copied / "pre", best=True) == first
    assert model_folder(copied / "qat") == Run(copied / "qat" / "stage2").latest_checkpoint()
    assert model_folder(copied / "qat", best=True) == Run(copied / "qat").latest_checkpoint()
    (first / "model.safetensors").write_bytes(b"torn")
    assert model_folder(copied / "pre", best=True) == second
    with pytest.raises(ForgeError, match="is not a folder"):
        model_folder(second / "config.json")
    monkeypatch.chdir(copied)
    assert [absolute_source(name) for name in ("pre", "gpt2", "a/b")] == [str(copied / "pre"), "gpt2", "a/b"]


def begin(folder, run_name):
    folder.mkdir(parents=True)
    record = {"format": "forge_lab.run", "format_version": 1, "job": "pretrain", "data": {}}
    (folder / "run.json").write_text(json.dumps(record | {"settings": {"run_name": run_name}}))


def test_two_names_never_share_a_folder(tmp_path):
    workspace = Workspace(tmp_path, "cpu")
    names = ["a b", "a/b", "a:b", "a_b", "A_b", "..", "_.", "", "é" * 200, "é" * 200 + "x"]
    folders = [workspace.run_dir(name) for name in names]
    for name, folder in zip(names, folders, strict=True):
        assert folder.parent == tmp_path / "runs" / "cpu"
        begin(folder, name)
    assert [workspace.run_dir(name) for name in names] == folders and folders[3].name == "a_b"
    assert workspace.group_dir("c_d") != workspace.group_dir("c d")


def test_runs_of_the_first_release_are_found_by_their_names(tmp_path):
    workspace, runs = Workspace(tmp_path, "cpu"), tmp_path / "runs" / "cpu"
    for folder, run_name in {"a_b": "a b", "a_b_lora": "a b", "a_b_ternary/qat": "qat", "sllm": None}.items():
        begin(runs / folder, run_name)
    assert workspace.run_dir("sllm") == runs / "sllm"
    for suffix in ("", "_lora", "_ternary"):
        assert workspace.group_dir(f"a b{suffix}") == runs / f"a_b{suffix}"
        assert not any(workspace.run_dir(f"{other}{suffix}").exists() for other in ("a_b", "a:b"))


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_appears_whole_or_not_at_all(exists, tmp_path):
    out = tmp_path / "out"
    if exists:
        (out / "inner").mkdir(parents=True)
        (out / "inner" / "kept").write_text("old")
    before = sorted(tmp_path.rglob("*"))

    def write(error=None):
        with atomic_folder(out) as aside:
            (aside / "inner").mkdir()
            (aside / "inner" / "new").write_text("new")
            assert not (out / "inner" / "new").exists()
            if error:
                raise error

    with pytest.raises(OSError, match="full"):
        write(OSError("full"))
    assert sorted(tmp_path.rglob("*")) == before
    write()
    assert set(tmp_path.rglob("*")) == {*before, out, out / "inner", out / "inner" / "new"}
