"""Files that changed while no trainer was running."""

import json
import shutil

import pytest

from forge_lab import ForgeError
from forge_lab.models import Transformer
from forge_lab.recipes.convert import convert
from forge_lab.runs import Run
from forge_lab.settings import ConvertSettings

from support import contents, edit_json, losses, small_model


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-50] ^= 1
    path.write_bytes(content)


def delete(path):
    path.unlink()


@pytest.fixture
def command(cli, pretrain, tmp_path):
    """It has been run, and has saved steps 2 and 4."""
    words = [*pretrain, "--run_dir", tmp_path / "run", "--max_steps", 4, "--save_every", 2]
    cli(*words)
    return words


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *[("model.safetensors", damage) for damage in (truncate, flip_a_bit, delete)],
        *[("optimizer.safetensors", flip_a_bit), ("config.json", truncate), ("tokenizer.json", delete)],
        *[("training_state.json", truncate), ("training_state.json", delete)],
        ("training_state.json", lambda path: edit_json(path, val_loss="low")),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, command, tmp_path, caplog, name, damage):
    run = Run(tmp_path / "run")
    newest, expected = run.latest_checkpoint(), losses(run.path)
    weights = (newest / "model.safetensors").read_bytes()
    damage(newest / name)
    damaged = sorted(contents(newest).values())
    cli(*command)
    assert caplog.text.count(f"{newest / name} ") == caplog.text.count("Falling back to") == 1
    assert [(row["step"], row["loss"]) for row in run.rows("loss")] == list(expected.items())
    assert (newest / "model.safetensors").read_bytes() == weights
    assert sorted(contents(newest.with_name(newest.name + ".damaged")).values()) == damaged


def test_generate_falls_back_too_and_needs_no_optimizer(cli, command, tmp_path, caplog):
    older, newest = Run(tmp_path / "run").checkpoints()
    (newest / "optimizer.safetensors").unlink()
    cli("generate", tmp_path / "run", "--prompt", "def", "--gen_length", 2)
    assert "Falling back" not in caplog.text
    truncate(newest / "model.safetensors")
    cli("generate", tmp_path / "run", "--prompt", "def", "--gen_length", 2)
    assert f"Falling back to {older}" in caplog.text


def test_a_damaged_checkpoint_is_refused_however_it_is_named(cli, command, shards, tmp_path):
    newest = Run(tmp_path / "run").latest_checkpoint()
    cli("generate", newest, "--prompt", "def", "--gen_length", 1)
    flip_a_bit(newest / "model.safetensors")
    (tmp_path / "link").symlink_to(newest)
    (tmp_path / "links").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "links" / name).symlink_to(newest / name)
    new_run = ["--run_dir", tmp_path / "new", "--max_steps", 1]
    on_shards = [*new_run, "--data_dir", shards.path]
    for path in (newest, tmp_path / "link", tmp_path / "links", shutil.copytree(newest, tmp_path / "copy")):
        for words in (
            ["eval", path, "--data_dir", shards.path],
            ["export", path, "--out", tmp_path / "out"],
            ["generate", path, "--prompt", "def"],
            ["chat", path],
            ["pretrain", "--init", path, *on_shards],
            ["qat", "--init", tmp_path / "init", "--teacher", path, "--distill", 0.5, *on_shards],
            ["tune", "--model", path, *new_run],
        ):
            assert "model.safetensors has changed since it was saved" in cli(*words, status=1)
        with pytest.raises(ForgeError, match="has changed since"):
            Transformer.from_pretrained(path)
    state = json.loads((newest / "training_state.json").read_text())
    del state["files"]  # as the message says, after a change on purpose
    (newest / "training_state.json").write_text(json.dumps(state))
    Transformer.from_pretrained(newest)


def test_the_training_state_of_other_software_is_not_taken_for_damage(tmp_path):
    small_model().save_pretrained(tmp_path)
    (tmp_path / "training_state.json").write_text('{"epoch": 3}')
    Transformer.from_pretrained(tmp_path)


def test_with_every_checkpoint_damaged_nothing_is_touched(cli, command, tmp_path):
    for folder in Run(tmp_path / "run").checkpoints():
        flip_a_bit(folder / "model.safetensors")
    before = contents(tmp_path / "run")
    assert "no whole checkpoint" in cli(*command, status=1)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step_00000004/training_state.json"])
def test_a_newer_format_is_refused_and_not_taken_for_damage(cli, command, tmp_path, name):
    edit_json(tmp_path / "run" / name, format_version=2)
    before = contents(tmp_path / "run")
    assert "format version 2" in cli(*command, status=1)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("change", ["token", "tokenizer", "converted again"])
def test_shards_that_changed_under_a_run_are_noticed(cli, pretrain, shards, tmp_path, change):
    folder = shutil.copytree(shards.path, tmp_path / "shards")
    command = [*pretrain, "--data_dir", folder, "--run_dir", tmp_path / "run"]
    cli(*command, "--max_steps", 1)
    if change == "token":
        flip_a_bit(folder / "train_00000.bin")
    elif change == "tokenizer":
        edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    else:
        shutil.rmtree(folder)
        convert(["stdlib"], folder, ConvertSettings(tokenizer=shards.path, max_documents=6, val_fraction=0.3))
    before = contents(tmp_path / "run")
    error = cli(*command, "--max_steps", 2, status=1)
    assert {"token": "train_00000.bin", "tokenizer": "tokenizer"}.get(change, "other data") in error
    assert contents(tmp_path / "run") == before
