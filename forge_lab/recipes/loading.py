"""Which model a path or a name means. Every command asks here, so they all agree."""

from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.models.lora_base import Base
from forge_lab.runs import STAGE_2_DIR, Run
from forge_lab.storage import looks_like_hub_name
from forge_lab.training.checkpoints import best_checkpoint
from forge_lab.training.integrity import newest_whole


def find_model(source: str | Path, *, best: bool = False) -> Base:
    """Find the model that `source` means. Of a model on the Hub, only the small files are fetched.

    Args:
        source: A run directory, a checkpoint, a model's or an adapter's folder, or a name on the Hub such as
            `gpt2`. A path that exists comes before a name. A run means its newest undamaged checkpoint, or
            that of its stage 2 if it has one.
        best: Take the run's checkpoint with the lowest validation loss, and stage 1 before stage 2, as `qat` does.
    """
    if not str(source):
        raise ForgeError("The model's name is empty. Give a run directory, a folder or a name on the Hub.")
    path = Path(source).expanduser()
    if path.name == "checkpoints" and Run(path.parent).record():
        path, stages = path.parent, [Run(path.parent)]
    else:
        stages = [Run(path), Run(path / STAGE_2_DIR)]
    for run in stages if best else reversed(stages):
        if run.checkpoints():
            return Base.open(best_checkpoint(run) if best else str(newest_whole(run, weights_only=True)))
    if any(run.record() or run.launch() for run in stages):
        raise ForgeError(f"{path} has no checkpoint yet. Train until save_every, or stop the run.")
    return Base.open(source)


def model_folder(source: str | Path, *, best: bool = False) -> Path:
    """Return the folder of the model that `find_model` finds, with its weights fetched if it is on the Hub."""
    found = find_model(source, best=best)
    if found.revision:
        found.weight_files  # noqa: B018 (fetches them)
    return found.folder


def absolute_source(source: str | Path) -> str:
    """Return `source` as a run should record it: a path becomes absolute, and a name on the Hub stays."""
    path = Path(source).expanduser()
    is_name = looks_like_hub_name(str(source)) or path.name == str(source)
    return str(source) if is_name and not path.exists() else str(path.resolve())
