"""A sweep: a grid of runs of one job. Each is named for its values, and all are checked before the first starts."""

import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError, differences, suggestion
from forge_lab.keys import hide_keys, storable
from forge_lab.launch.queue import cards_for, run_queue
from forge_lab.launch.trainers import check_same_settings
from forge_lab.models.custom_code import describe_values, edits
from forge_lab.recipes import any_job, llm, origins
from forge_lab.recipes.loading import find_model
from forge_lab.recipes.workspace import safe_name
from forge_lab.run_list import format_setting
from forge_lab.run_writer import check_trackers
from forge_lab.runs import ALIVE, Run, run_of, runs_under
from forge_lab.settings import LaunchSettings, QatSettings, TrainSettings, TuneSettings
from forge_lab.storage import write_json
from forge_lab.training import FitResult
from forge_lab.training.plan import make_plan

MOST_RUNS = 1000
LONGEST_VALUE = 40  # bytes of one value in a folder's name
CODE = ("build", "loss", "optimizer")  # these take a function or a class
_OF_THE_SWEEP = ("run_dir", "run_name", "resume", "extra_steps")


@dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        values: What it has of each varied name: a setting's value, or a label.
        job: Trains it, given `settings`.
        code: Describes the user's code in `job`, so that an edit is noticed.
    """

    values: dict[str, Any]
    settings: TrainSettings
    job: Callable[[Any], FitResult]
    code: dict[str, str]

    def __post_init__(self) -> None:
        if "loss" in self.code and getattr(self.settings, "distill", None):
            raise ForgeError("Your loss takes the place of distillation. Set distill to 0 for every run.")

    def is_over(self) -> bool:
        """Return whether the run has reached its last step, or has ended on a loss that is not finite."""
        run = run_of(self.settings)
        status = run.status()
        if status["state"] == "finished":
            return status["step"] >= (self.settings.max_steps or status["step"])
        return status["state"] == "failed" and run.outcome_state(status) == "diverged"

    def register(self) -> None:
        """Write the run's sweep.json. A run that has begun keeps the fingerprint of the model that it began from."""
        run = run_of(self.settings)
        if run.checkpoints() and (before := run.sweep_entry()):
            start = before["start"]
        elif source := getattr(self.settings, "init", None) or getattr(self.settings, "model", None):
            start = find_model(source, best=isinstance(self.settings, QatSettings)).fingerprint[:8]
        else:
            start = ""
        run.path.mkdir(parents=True, exist_ok=True)
        write_json(run.sweep_path, {"values": storable(self.values), "code": self.code, "start": start})


def sweep(
    kind: type[TrainSettings], vary: Mapping[str, Any], flags: Mapping[str, Any], how: LaunchSettings
) -> Path:
    """Check and train the runs of a sweep, as `forge_lab.sweep` describes. Return its folder."""
    folder = run_of(kind(run_dir=flags.get("run_dir"))).path.resolve()
    if Run(folder).exists():
        raise ForgeError(f"{folder} holds a run. Give a sweep a run_dir of its own.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ForgeError("A sweep starts its own processes. Leave out torchrun, and set nproc.")
    for name in ("run_name", "extra_steps"):
        if flags.get(name):
            raise ForgeError(f"A sweep takes no {name}. It names its runs, and max_steps gives their length.")
    fixed = {name: value for name, value in flags.items() if name not in _OF_THE_SWEEP}
    points = grid(vary, kind, CODE)
    if both := vary.keys() & fixed.keys():
        raise ForgeError(f"{min(both)} is both varied and set. Leave one of them out.")
    own_model = any(callable((fixed | given).get("build")) for _, given in points)
    stored: dict[int, tuple[Path, Any]] = {}  # for each model in memory, its one copy and any builder

    def trial(values: dict[str, Any], given: dict[str, Any], run_dir: Path) -> Trial:
        code = take_code(given)
        described = describe_values(code)
        for role in ("init", "model"):
            if isinstance(model := given.get(role), llm.LLM | nn.Module):
                if id(model) not in stored:
                    loaded = llm.load(model, build=fixed.get("build"))
                    stored[id(model)] = origins.store(loaded.model, loaded.tokenizer, Run(folder))
                given[role], build = stored[id(model)]
                if build and "build" in vary:
                    raise ForgeError(
                        f"{role} is a model of your own, which build cannot replace. Vary {role}."
                    )
                code = code if "build" in vary else code | {"build": build}
        settings = kind(**given, run_dir=run_dir, resume=True)
        _refuse_edited(Run(run_dir), described)
        return Trial(
            values, _checked(settings, code, own_model, data), partial(any_job.run, **code), described
        )

    data: dict[str, TrainingData] = {}
    trials = []
    for (values, given), run_dir in zip(
        points, run_dirs(folder, [values for values, _ in points]), strict=True
    ):
        try:
            trials.append(trial(values, fixed | given, run_dir))
        except ForgeError as error:
            raise ForgeError(f"Nothing was started, because of the run {run_dir.name}: {error}") from None
    data.clear()
    if len(devices := {each.settings.device for each in trials}) > 1:
        raise ForgeError("A sweep's runs share one kind of device. Sweep each device in a call of its own.")
    cards = cards_for(devices.pop(), how.nproc)
    run_queue(folder, [(each.job, each.settings) for each in pending(trials)], how, cards)
    return folder


def grid(
    vary: Mapping[str, Any], kind: type[TrainSettings], code: Iterable[str]
) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Return each combination of values twice: as it is named, and as it is given to the job.

    Seeds change slowest, so that an unfinished sweep has every group. `code` lists the names that are no settings.
    """
    if not (isinstance(vary, Mapping) and vary):
        raise ForgeError(
            'vary takes the values of each setting, such as {"max_lr": [1e-3, 4e-3], "seed": [0, 1]}.'
        )
    known = {*kind.model_fields, *code} - set(_OF_THE_SWEEP)
    for name in vary.keys() - known:
        raise ForgeError(f"{name} cannot be varied. {suggestion(str(name), known)}")
    axes = {name: _axis(name, vary[name], kind) for name in sorted(vary, key=lambda name: name != "seed")}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise ForgeError(f"The grid has {count:,} runs, and a sweep takes {MOST_RUNS:,}. Vary fewer values.")
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return [
        ({name: point[name][0] for name in vary}, {name: point[name][1] for name in vary}) for point in points
    ]


def run_dirs(folder: Path, points: list[dict[str, Any]]) -> list[Path]:
    """Return the folder for each combination of values. A run that has those values already keeps its folder.

    It may have got one as a default, before that setting was varied.
    """
    earlier = {}
    for run in runs_under(folder):
        if run.path.parent == folder and (entry := run.sweep_entry()):
            settings = run.settings() or (run.launch() or {}).get("job", {}).get("settings", {})
            earlier[run.path] = (entry["values"].keys(), settings | entry["values"])

    def folder_for(values: dict[str, Any]) -> Path:
        for path, (varied, has) in earlier.items():
            if varied <= values.keys() and all(has.get(name) == value for name, value in values.items()):
                return path
        name = ",".join(f"{name}={_in_name(value)}" for name, value in values.items())
        return folder / (name if len(name.encode()) <= 200 else _shortened(name, name, 200))

    paths = [folder_for(storable(values)) for values in points]
    if len({str(path).casefold() for path in paths}) < len(paths):  # some file systems ignore case
        raise ForgeError(
            "Two runs would get the same folder. Give each value once, and give each its own name."
        )
    return paths


def take_code(given: dict[str, Any]) -> dict[str, Any]:
    """Take the user's functions and classes out of a run's values, which leaves its settings."""
    return {name: given.pop(name) for name in CODE if _is_code(name, given)}


def pending(trials: list[Trial]) -> list[Trial]:
    """Register the trials, and return those that have steps left."""
    for trial in trials:
        trial.register()
    return [trial for trial in trials if not trial.is_over()]


def _axis(name: str, values: Any, kind: type[TrainSettings]) -> list[tuple[Any, Any]]:
    """Return the label and the value of each choice for one name. A plain value, once converted, is its own label."""
    if isinstance(values, str | Path) or not isinstance(values, Iterable):
        raise ForgeError(f"To vary {name}, give a list of values, or a dict of names and values.")
    if isinstance(values, Mapping):
        axis = [(str(label), value) for label, value in values.items()]
    else:
        listed = itertools.islice(values.tolist() if hasattr(values, "tolist") else values, MOST_RUNS + 1)
        axis = [(_label(name, value, kind), value) for value in listed]
    labels = [label for label, _ in axis]
    if not labels or any(labels.count(label) > 1 for label in labels):
        raise ForgeError(f"To vary {name}, give at least one value, and each only once.")
    return axis


def _label(name: str, value: Any, kind: type[TrainSettings]) -> Any:
    if not (_is_code(name, {name: value}) or isinstance(value, llm.LLM | nn.Module)):
        converted = kind(**{name: value}).model_dump(mode="json")[name]
        return str(Path(converted).resolve()) if name == "data_dir" and converted else converted
    if value is not None and not getattr(value, "__name__", "").isidentifier():
        raise ForgeError(
            f'A value of {name} has no name. Give a dict, such as {{"baseline": None, "mine": ...}}.'
        )
    return value and value.__name__


def _is_code(name: str, given: Mapping[str, Any]) -> bool:
    """Return whether `given` has a function or class for `name`, or None in place of one."""
    if name not in CODE or name not in given or (name == "optimizer" and isinstance(given[name], str)):
        return False
    if given[name] is not None and (isinstance(given[name], nn.Module) or not callable(given[name])):
        raise ForgeError(f"{name} takes a function or a class, and was given a {type(given[name]).__name__}.")
    return True


def _in_name(value: Any) -> str:
    """Spell a value for a folder's name. One that does not fit as it is gets a checksum."""
    text = hide_keys(repr(value) if isinstance(value, float) else format_setting(value))
    is_plain = safe_name(text) == text and len(text.encode()) <= LONGEST_VALUE
    return text if is_plain else _shortened(safe_name(text.rpartition("/")[2]), text, LONGEST_VALUE)


def _shortened(readable: str, whole: str, size: int) -> str:
    start = readable.encode()[: size - 9].decode(errors="ignore")
    return f"{start}@{zlib.crc32(whole.encode(errors='surrogatepass')):08x}"


def _refuse_edited(run: Run, code: dict[str, str]) -> None:
    """Raise if a run has trained with other code. It would be averaged with its new seeds, or stand for the edit."""
    before = run.sweep_entry() if run.checkpoints() or run.status()["state"] in ALIVE else None
    if not before:
        return
    given = [
        {name: "yours" if name in each else "the standard one" for name in CODE}
        for each in (before["code"], code)
    ]
    if changes := differences(*given) or edits(before["code"], code):
        raise ForgeError(
            f"It was trained with other code:{changes}\nUndo that, or give the new code a new name."
        )


def _checked(
    settings: TrainSettings, code: Mapping[str, Any], own_model: bool, loaded: dict[str, TrainingData]
) -> TrainSettings:
    """Return resolved settings, or raise what their job would before it trains. `loaded` keeps the latest data."""
    settings = any_job.resolve(settings, own_model=own_model)
    if (key := any_job.data_key(settings.replace(seed=0))) not in loaded:
        loaded.clear()
        loaded[key] = any_job.recipe_of(settings).load_data(settings)
    data, run = loaded[key], run_of(settings)
    if isinstance(settings, TuneSettings):
        settings = any_job.recipe_of(settings).schedule(settings, data)
    if not (settings.max_steps or getattr(settings, "stage", 1) == 2):
        raise ForgeError("It would never end. Set max_steps.")
    make_plan(settings, data)
    check_trackers(settings.report_to)
    if run.status()["state"] in ALIVE:
        check_same_settings(run, settings)
    elif not (code.get("build") or run.checkpoints()):
        any_job.recipe_of(settings).check_model(settings, data)
    return settings
