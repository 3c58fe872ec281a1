"""Saving, loading, choosing and pruning checkpoints. A checkpoint is a Hugging Face folder plus the training state."""

import inspect
import itertools
import logging
import math
import pickle
import shutil
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from forge_lab.checksums import (
    FORMAT,
    FORMAT_VERSION,
    OPTIMIZER_FILE,
    STATE_FILE,
    find_damage,
    list_files,
    read_state,
)
from forge_lab.data.conversations.chat import record_end_ids
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError, warn_once
from forge_lab.models.interface import WrappedModel
from forge_lab.models.weights import copy_tensors, first_names, stored_tensors
from forge_lab.runs import Run
from forge_lab.storage import PARTIAL, atomic_folder, fsync, write_json
from forge_lab.training.loop import Engine
from forge_lab.training.parallel import Sharded

logger = logging.getLogger(__name__)
PART_BYTES = 4 * 10**9  # the largest safetensors file, which bounds the memory that saving needs
OTHER_STATE_FILE = "optimizer.pt"  # what a user's optimizer keeps besides tensors for each weight


@dataclass
class TrainingState:
    """How far a run has come. The step alone decides which examples come next."""

    step: int = 0
    elapsed_s: float = 0.0
    dropped_steps: int = 0
    val_loss: float | None = None  # None unless this step was validated
    tokens: int | None = 0  # trained on so far; None if the run began before they were counted


def save_checkpoint(
    run: Run,
    engine: Engine,
    tokenizer: Tokenizer | None,
    progress: TrainingState,
    code: Mapping[str, str] | None = None,
) -> Path:
    """Write the checkpoint of `progress.step` atomically, and return its folder.

    Every rank calls it, and rank 0 writes.

    Args:
        run: The run whose checkpoints folder gets it.
        engine: Holds the model, the optimizer and the loss scaler.
        tokenizer: Saved beside the weights, if there is one.
        progress: The step and the totals so far.
        code: The description of the user's own code that trained these weights.
    """
    folder, writes = run.checkpoints_dir / f"step_{progress.step:08d}", engine.group.rank == 0
    moments, other_state = optimizer_state(engine)
    state = {"format": FORMAT, "format_version": FORMAT_VERSION, "loss_scaler": engine.scaler.state_dict()}
    for leftover in run.checkpoints_dir.glob(f"step_*{PARTIAL}") if writes else ():
        shutil.rmtree(leftover)
    try:
        with atomic_folder(folder) if writes else nullcontext(folder) as staging:
            _save_model(engine, staging)
            _save_tensors(engine, moments, staging, "optimizer")
            if own := _objective_state(engine.objective):
                _save_tensors(engine, own, staging, "objective")
            if writes:
                if engine.custom_optimizer:
                    torch.save(other_state, staging / OTHER_STATE_FILE)
                if tokenizer:
                    tokenizer.save_pretrained(staging)
                    record_end_ids(staging, tokenizer)
                write_json(
                    staging / STATE_FILE,
                    state | asdict(progress) | {"files": list_files(staging), "code": code},
                )
                fsync(run.log_path)  # so that the log reaches this step even after a power cut
    except (OSError, SafetensorError) as error:
        raise ForgeError(
            f"Cannot save {folder} ({error}). Earlier checkpoints are whole: make room on the disk, and resume."
        ) from None
    return folder


def _save_model(engine: Engine, folder: Path) -> None:
    """Write the model's weights: in its own format if it has one, and otherwise as its `state_dict`."""
    model: Any = engine.model
    # A subclass that saves itself in its own way, or a transformers model, needs all of its weights at once.
    in_parts = (
        not isinstance(model, WrappedModel)
        and "with_weights" in inspect.signature(model.save_pretrained).parameters
    )
    if model.is_plain_module or (isinstance(engine.strategy, Sharded) and in_parts):
        _save_tensors(engine, model.stored_weights(), folder, "model")
        if not engine.group.rank:
            model.save_pretrained(folder, with_weights=False)
    else:
        engine.strategy.save_pretrained(folder)


def _save_tensors(engine: Engine, tensors: Mapping[str, Tensor], folder: Path, stem: str) -> None:
    """Write STEM.safetensors, or numbered parts and an index. Only one part is gathered at a time."""
    parts: list[dict[str, Tensor]] = [{}]
    sizes = {name: tensor.numel() * tensor.element_size() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if parts[-1] and sum(sizes[held] for held in parts[-1]) + sizes[name] > PART_BYTES:
            parts.append({})
        parts[-1][name] = tensor
    files: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        file = f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors" if parts[1:] else f"{stem}.safetensors"
        gathered = engine.strategy.gather(part)
        if not engine.group.rank:
            save_file(gathered, folder / file, {"format": "pt"})
        files |= dict.fromkeys(part, file)
        del gathered
    if parts[1:] and not engine.group.rank:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def _objective_state(objective: nn.Module) -> dict[str, Tensor]:
    """Return the weights and buffers of a custom objective itself, such as those of an auxiliary head."""
    state = first_names(objective.state_dict(keep_vars=True))
    return {name: tensor for name, tensor in state.items() if not name.startswith(("model.", "teacher."))}


def _optimized_weights(engine: Engine) -> dict[str, Tensor]:
    """Return the optimizer's weights by name, in the order in which its `state_dict` numbers them."""
    names = {weight: f"objective.{name}" for name, weight in engine.objective.named_parameters()}
    names |= {weight: name for name, weight in engine.objective.model.named_parameters()}
    return {names[weight]: weight for group in engine.optimizer.param_groups for weight in group["params"]}


def optimizer_state(engine: Engine) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split the optimizer's `state_dict` into each weight's tensors, labelled `NAME/KEY`, and the rest."""
    state_dict, names = engine.optimizer.state_dict(), list(_optimized_weights(engine))
    tensors: dict[str, Tensor] = {}
    rest = {}
    for number, state in state_dict["state"].items():
        if not isinstance(number, int):  # state of the optimizer as a whole
            rest[number] = state
            continue
        own = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        tensors |= {f"{names[number]}/{key}": value for key, value in own.items()}
        rest[number] = {key: value for key, value in state.items() if key not in own}
    return tensors, state_dict | {"state": rest}


def amend_state(folder: Path, **changes: Any) -> None:
    """Change a saved checkpoint's state, as when it was saved before it was validated."""
    write_json(folder / STATE_FILE, read_state(folder) | changes)


def load_training_state(folder: Path, engine: Engine) -> TrainingState:
    """Load the optimizer, the loss scaler and the objective's own weights, and return the run's progress.

    The model's weights are not loaded here: `Engine` takes them from its `checkpoint` argument.
    """
    state = read_state(folder)
    try:
        _load_optimizer(folder, engine)
    except (SafetensorError, FileNotFoundError, KeyError, pickle.PickleError) as error:
        raise ForgeError(
            f"Cannot read {folder / OPTIMIZER_FILE} ({error}). "
            "Restore it, or move that checkpoint away to resume from the one before."
        ) from None
    if any(folder.glob("objective*.safetensors")):
        with engine.strategy.loading():
            copy_tensors(_objective_state(engine.objective), stored_tensors(folder, stem="objective"), folder)
    if state["loss_scaler"]:
        engine.scaler.load_state_dict(state["loss_scaler"])
    return TrainingState(**{field.name: state.get(field.name) for field in fields(TrainingState)})  # type: ignore[arg-type]


def _load_optimizer(folder: Path, engine: Engine) -> None:
    optimizer, weights = engine.optimizer, _optimized_weights(engine)
    numbers = {name: number for number, name in enumerate(weights)}
    state_dict: dict[str, Any] = optimizer.state_dict() | {"state": {}}
    if engine.custom_optimizer:
        state_dict = torch.load(folder / OTHER_STATE_FILE, engine.accelerator.device, weights_only=True)
    for label, tensor in stored_tensors(folder, stem="optimizer"):
        name, key = label.rsplit("/", 1)
        if name not in weights:
            raise ForgeError(
                f"{folder} was saved while {name} trained, and now it does not. Let it train again, or start a "
                "new run from these weights."
            )
        state_dict["state"].setdefault(numbers[name], {})[key] = engine.strategy.shard_like(
            tensor, weights[name]
        )
    optimizer.load_state_dict(state_dict)
    # torch has cast every tensor to its weight's dtype, and has mangled strings. Put those back.
    for number, weight in enumerate(weights.values()):
        for key, stored in state_dict["state"].get(number, {}).items():
            loaded = optimizer.state[weight].get(key)
            if isinstance(stored, str):
                optimizer.state[weight][key] = stored
            elif isinstance(stored, Tensor) and isinstance(loaded, Tensor) and stored.dtype != loaded.dtype:
                optimizer.state[weight][key] = stored.to(loaded.device)


def prune_checkpoints(run: Run, keep_last: int) -> None:
    """Delete old checkpoints. Keep the newest `keep_last` and the best. Never delete one that cannot be read."""
    losses = _val_losses(run)
    ranked = _by_val_loss(losses)
    kept = ranked[:1] + [folder for folder in ranked if read_state(folder).get("may_be_a_base")][:1]
    for folder in run.checkpoints()[: -keep_last or 0]:
        if folder in losses and folder not in kept:
            _rescue_added_files(folder, run.path / f"from_{folder.name}")
            shutil.rmtree(folder.rename(folder.with_name(folder.name + PARTIAL)))


def _rescue_added_files(checkpoint: Path, refuge: Path) -> None:
    """Move what the user has put into a checkpoint, such as an export, to the folder `refuge`."""
    listed = read_state(checkpoint).get("files")
    own = listed or [path.name for path in checkpoint.iterdir() if path.suffix in (".json", ".safetensors")]
    for path in sorted(checkpoint.iterdir()):
        if path.name not in (*own, STATE_FILE):
            refuge.mkdir(exist_ok=True)
            logger.warning("%s is deleted, so %s moves to %s.", checkpoint, path.name, refuge)
            path.rename(refuge / path.name)


def latest_valid_checkpoint(run: Run, *, weights_only: bool = False) -> Path | None:
    """Return the newest undamaged checkpoint, and warn of each newer one that is damaged.

    Returns None if the run has no checkpoint, and raises if all are damaged. `weights_only` skips the
    optimizer's files.
    """
    problems: list[str] = []
    for folder in reversed(run.checkpoints()):
        if not (problem := find_damage(folder, weights_only=weights_only)):
            for passed_over in problems:
                warn_once(f"{passed_over} Falling back to {folder}.")
            return folder
        problems.append(problem)
    if problems:
        raise ForgeError(
            f"{problems[0]} {run.path} has no whole checkpoint to fall back to. Restore the file from a copy, "
            f"or choose a new {run.chosen_by}."
        )
    return None


def set_aside_after(run: Run, checkpoint: Path) -> None:
    """Rename the damaged checkpoints that follow a valid one, since their steps will be saved again."""
    folders = run.checkpoints()
    for folder in folders[folders.index(checkpoint) + 1 :]:
        names = (folder.with_name(f"{folder.name}.damaged{n or ''}") for n in itertools.count())
        kept = folder.rename(next(name for name in names if not name.exists()))
        logger.warning("The damaged checkpoint is kept as %s.", kept)


def lowest_val_loss(run: Run) -> float:
    """Return the lowest validation loss of any checkpoint, or infinity if none was validated."""
    return min((loss for loss in _val_losses(run).values() if loss is not None), default=math.inf)


def best_checkpoint(run: Run) -> Path:
    """Return the undamaged checkpoint with the lowest validation loss, or the newest if none was validated."""
    for folder in _by_val_loss(_val_losses(run)):
        if not (problem := find_damage(folder, weights_only=True)):
            return folder
        warn_once(f"{problem} Passing over that checkpoint.")
    return latest_valid_checkpoint(run, weights_only=True) or run.latest_checkpoint()


def _by_val_loss(losses: Mapping[Path, float | None]) -> list[Path]:
    """Return the validated checkpoints, best first."""
    return [
        folder for _, folder in sorted((loss, folder) for folder, loss in losses.items() if loss is not None)
    ]


def _val_losses(run: Run) -> dict[Path, float | None]:
    """Return each readable checkpoint's validation loss, or None for one that was not validated."""
    losses = {}
    for folder in run.checkpoints():
        with suppress(ForgeError):
            losses[folder] = read_state(folder)["val_loss"]
    return losses
