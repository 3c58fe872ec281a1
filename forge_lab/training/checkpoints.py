"""A checkpoint: a Hugging Face folder plus the training state, written aside and then renamed."""

import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.runs import Run
from forge_lab.storage import PARTIAL, write_json
from forge_lab.training.engine import Engine
from forge_lab.training.integrity import (
    FORMAT,
    FORMAT_VERSION,
    OPTIMIZER_FILE,
    STATE_FILE,
    list_files,
    read_state,
)
from forge_lab.training.optimizers import load_named_state, named_state


@dataclass
class Progress:
    """How far a run has come. The step alone decides which examples come next."""

    step: int = 0
    elapsed_s: float = 0.0
    dropped_steps: int = 0
    val_loss: float | None = None  # of the weights at this very step, if they were validated


def save_checkpoint(run: Run, engine: Engine, tokenizer: Tokenizer | None, progress: Progress) -> Path:
    """Every process of the engine's group calls it, and the first writes."""
    folder = run.checkpoints_dir / f"step_{progress.step:08d}"
    save_model = engine.strategy.model_saver()
    parameters = dict(engine.objective.model.named_parameters())
    moments = engine.strategy.collect(named_state(engine.optimizer, parameters))
    if engine.group.rank:
        return folder
    aside = folder.with_name(folder.name + PARTIAL)
    for leftover in run.checkpoints_dir.glob(f"step_*{PARTIAL}"):
        shutil.rmtree(leftover)
    state = {"format": FORMAT, "format_version": FORMAT_VERSION, "loss_scaler": engine.scaler.state_dict()}
    try:
        aside.mkdir(parents=True)
        save_model(aside)
        if tokenizer:
            tokenizer.save_pretrained(aside)
        save_file(moments, aside / OPTIMIZER_FILE)
        write_json(aside / STATE_FILE, state | asdict(progress) | {"files": list_files(aside)})
        for path in (*aside.iterdir(), aside, run.log_path):  # the log too, or a power cut could leave a gap
            _flush(path)
        aside.rename(folder)
        _flush(run.checkpoints_dir)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(aside, ignore_errors=True)
        raise ForgeError(
            f"Cannot save {folder} ({error}). Earlier checkpoints are whole: make room on the disk, and resume."
        ) from None
    return folder


def record_validation(folder: Path, val_loss: float | None) -> None:
    """For a checkpoint that was saved before it was validated."""
    write_json(folder / STATE_FILE, read_state(folder) | {"val_loss": val_loss})


def load_checkpoint(folder: Path, engine: Engine) -> Progress:
    """The weights and the training state, into an engine that is not sharded."""
    engine.objective.model.load_weights(folder)
    return load_training_state(folder, engine)


def load_training_state(folder: Path, engine: Engine) -> Progress:
    """All but the weights, which are loaded before an engine may shard them."""
    state, parameters = read_state(folder), dict(engine.objective.model.named_parameters())
    try:
        moments = {
            label: engine.strategy.spread(tensor, parameters[label.rpartition("/")[0]])
            for label, tensor in load_file(folder / OPTIMIZER_FILE).items()
        }
        load_named_state(engine.optimizer, parameters, moments)
    except (SafetensorError, FileNotFoundError, KeyError) as error:
        raise ForgeError(
            f"Cannot read {folder / OPTIMIZER_FILE} ({error}). "
            "Restore it, or move that checkpoint away to resume from the one before."
        ) from None
    if state["loss_scaler"]:
        engine.scaler.load_state_dict(state["loss_scaler"])
    return Progress(**{field.name: state[field.name] for field in fields(Progress)})


def prune_checkpoints(run: Run, keep_last: int) -> None:
    """Keep the newest `keep_last`, and the one with the lowest validation loss."""
    readable, best = _val_losses(run), best_checkpoint(run)  # what we cannot read is not ours to delete
    for folder in run.checkpoints()[: -keep_last or 0]:
        if folder in readable and folder != best:
            shutil.rmtree(folder.rename(folder.with_name(folder.name + PARTIAL)))


def best_checkpoint(run: Run) -> Path:
    """The one with the lowest validation loss, or the newest where none was validated."""
    losses = {folder: loss for folder, loss in _val_losses(run).items() if loss is not None}
    return min(losses, key=losses.__getitem__) if losses else run.latest_checkpoint()


def _val_losses(run: Run) -> dict[Path, float | None]:
    losses = {}
    for folder in run.checkpoints():
        with suppress(ForgeError):
            losses[folder] = read_state(folder)["val_loss"]
    return losses


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
