"""The commands as functions. `forge_lab` exports them, and the command line calls them.

Each imports what it needs when it is called, so that `--help`, `convert` and `runs` load no torch. The first line of
a docstring is the command's line in `--help`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from forge_lab.errors import ForgeError, suggestion
from forge_lab.paths import user_path
from forge_lab.runs import Run, run_of
from forge_lab.settings import (
    AnswerSettings,
    ChatSettings,
    ConvertSettings,
    DoctorSettings,
    EvalSettings,
    ExportSettings,
    GenerateSettings,
    LaunchSettings,
    MigrateSettings,
    NotebookSettings,
    PretrainSettings,
    QatSettings,
    ReadSettings,
    TrainSettings,
    TuneSettings,
)
from forge_lab.settings.base import takes_flags

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from torch import nn

    from forge_lab import hardware, migration
    from forge_lab.data.shards import Shards
    from forge_lab.decoding import Generation
    from forge_lab.recipes.answers import Answers
    from forge_lab.recipes.chat import Chat
    from forge_lab.recipes.evaluate import Evaluation
    from forge_lab.recipes.export import Export
    from forge_lab.recipes.llm import LLM
    from forge_lab.training import FitResult


@takes_flags(DoctorSettings)
def doctor(
    *,
    full: bool = False,
    preset: Literal["auto", "smoke", "cpu", "gpu"] = "auto",
    **flags: Any,
) -> hardware.Report | dict[str, Any]:
    """Report the GPUs, what works on them, and how to fix what does not.

    Args:
        full: Also run each job and the benchmark, for up to ten minutes. The result is then the whole report as a
            dict, which is printed as it grows, and saved in the work folder.
        preset: The size of those jobs.
    """
    from forge_lab import checkup, hardware

    settings = DoctorSettings(**flags).checked_for(full, preset)
    if full:
        return checkup.run_checkup(NotebookSettings(preset=preset))[0]
    return hardware.examine(settings.kfd_nodes)


def init(folder: str | Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks into a folder.

    Returns the files that were written, and those that were there already and are left as they are.
    """
    from forge_lab.launch.notebooks import copy_notebooks

    return copy_notebooks(user_path(folder))


def run(*notebooks: str | Path, **parameters: Any) -> list[Path]:
    """Execute notebooks headlessly, with parameters.

    Args:
        *notebooks: Paths, numbers such as "04", or "all".
        **parameters: Values for their parameters, such as `preset="smoke"`.

    Returns:
        The executed copies.
    """
    from forge_lab.launch import batch

    if not notebooks:
        raise ForgeError('Name the notebooks to run: paths, numbers such as "04", or "all".')
    return list(batch.run_notebooks(list(map(str, notebooks)), parameters))


def list_runs(
    folder: str | Path | None = None,
    *,
    group: bool = False,
    sort: str | None = None,
    out: str | Path | None = None,
) -> Any:
    """List the runs under a folder, with the settings in which they differ.

    Args:
        folder: Searched at any depth. By default, the work folder.
        group: Join the runs that differ only in their seed, and compare each group with the best.
        sort: `val_loss` or a score, to put the best first; or a setting's name.
        out: Also save the table in this file, which ends in .csv, .md or .tex.

    Returns:
        A dict for each run, or with `group` a DataFrame with a row for each group.
    """
    from forge_lab.comparison.tables import Listing

    listing = Listing.of(folder or NotebookSettings().work_dir, group=group, sort=sort, out=out)
    return listing.frame() if group else listing.rows


def plot(
    runs: str | Path | DataFrame, *, x: str = "step", y: str = "val_loss", out: str | Path | None = None
) -> Figure:
    """Draw a figure of the runs under a folder, with the mean and the deviation over their seeds.

    Args:
        runs: A folder, or the rows of a table that `sweep` or `list_runs` returned.
        x: `step`, `tokens` or `time` gives curves. A setting's name gives the final loss against that setting, and
            `setting` stands for the first that differs. `compute` gives it against FLOPs, with a power law.
        y: Any number in the log, such as `loss` or `val_bpb`.
        out: Also save the figure in this file, which ends in .pdf, .png or .svg.
    """
    from forge_lab.comparison.figures import plot

    return plot(runs, x, y, out)


@takes_flags(ConvertSettings)
def convert(*sources: str | Path | Sequence[str | Path], out: str | Path, **flags: Any) -> Shards:
    """Turn text, instruction data or other shards into token shards.

    Args:
        *sources: Files, folders, names of data sets, `stdlib` or `stdlib_functions`; or a list of those.
        out: A new or empty folder. An interrupted conversion in it continues, and a finished one is opened.
    """
    from forge_lab.recipes.convert import convert

    listed = [each for source in sources for each in ([source] if isinstance(source, str | Path) else source)]
    if not listed:
        raise ForgeError("There is nothing to convert. Give a file, a folder or a data set's name.")
    return convert(listed, out, ConvertSettings(**flags))


@takes_flags(ReadSettings)
def inspect(path: str | Path, *, rows: int = 3, **flags: Any) -> dict[str, Any]:
    """Check shards or text, and show what they hold.

    Args:
        path: Shards, or a file or folder of text or records.
        rows: How many documents the report includes.
    """
    from forge_lab.recipes.inspect import inspect

    return inspect(path, rows, ReadSettings(**flags))


@takes_flags(PretrainSettings, LaunchSettings)
def pretrain(
    *,
    init: str | Path | LLM | nn.Module | None = None,
    build: Callable[..., nn.Module] | None = None,
    **flags: Any,
) -> FitResult | None:
    """Pretrain a small language model on shards.

    Args:
        init: A run, checkpoint or pretrained model to start from, or a model in memory. By default, random weights.
        build: A function that returns a model of your own. It takes the standard model, or no argument.

    Returns:
        The result, or None while a detached run is still training.
    """
    from forge_lab.recipes.pretrain import pretrain

    return _train(pretrain, PretrainSettings, "init", init, build, flags)


@takes_flags(QatSettings, LaunchSettings)
def qat(
    *,
    init: str | Path | LLM | nn.Module | None = None,
    build: Callable[..., nn.Module] | None = None,
    **flags: Any,
) -> FitResult | None:
    """Train a ternary model: on text (stage 1), then on instructions (stage 2).

    Args:
        init: The run, checkpoint or model to start from. Stage 2 finds stage 1 in `run_dir`.
        build: For a model of your own, the function that builds it.

    Returns:
        The result, or None while a detached run is still training.
    """
    from forge_lab.recipes.qat import qat

    return _train(qat, QatSettings, "init", init, build, flags)


@takes_flags(TuneSettings, LaunchSettings)
def tune(
    *,
    model: str | Path | LLM | nn.Module | None = None,
    reward: str | Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    build: Callable[..., nn.Module] | None = None,
    **flags: Any,
) -> FitResult | None:
    """Tune a LoRA adapter, or every weight: on instructions, on preference pairs (DPO) or by a reward (GRPO).

    Args:
        model: The base: a causal model's name or folder, a run, or a model in memory. By default, one that fits
            the machine.
        reward: A function that scores sampled answers, and is called as in TRL; several, which are added up; or
            `FILE.py:FUNCTION`.
        build: For a model of your own, the function that builds it.

    Returns:
        The result, or None while a detached run is still training.
    """
    from forge_lab.recipes.tune import tune

    return _train(
        tune, TuneSettings, "model", model, build, flags | ({} if reward is None else {"reward": reward})
    )


def sweep(
    job: str | Callable[..., Any], *, run_dir: str | Path, vary: Mapping[str, Iterable[Any]], **flags: Any
) -> DataFrame:
    """Train a run for each combination of values, and compare them over their seeds.

    Every run is checked before the first starts. They share out the GPUs, and one that fails does not stop the
    others. Calling this again resumes what is unfinished, and adds what is new.

    Args:
        job: `pretrain`, `qat` or `tune`.
        run_dir: The sweep's folder. Each run gets one in it, named for its values.
        vary: For each setting, a list of values, or a dict of names and values. `build` takes functions that return
            a model, `loss` subclasses of `CrossEntropy`, and `optimizer` also functions from the model to an
            optimizer. There, None is the standard one.
        **flags: The job's other keywords, with `nproc` for each run, and `detach`.

    Returns:
        The table of `list_runs(run_dir, group=True)`.
    """
    from forge_lab import sweeps

    kinds: dict[str, type[TrainSettings]] = {
        "pretrain": PretrainSettings,
        "qat": QatSettings,
        "tune": TuneSettings,
    }
    if (name := str(getattr(job, "__name__", job))) not in kinds:
        raise ForgeError(f"A sweep cannot run {name}. {suggestion(name, kinds)}")
    how = _launching(flags)
    folder = sweeps.sweep(kinds[name], vary, flags | {"run_dir": run_dir}, how)
    if how.detach:
        print(f"Training in the background, in {folder}.", file=sys.stderr)
        print(f"To save and stop every run, create the file {Run(folder).stop_path}.", file=sys.stderr)
    return list_runs(folder, group=True)


@takes_flags(ExportSettings)
def export(model: str | Path, *, out: str | Path, **flags: Any) -> Export:
    """Write a trained model for transformers or llama.cpp, and check what was written.

    Args:
        model: A run directory, a checkpoint, or a model's folder.
        out: A new folder, or a new file.
    """
    from forge_lab.recipes.export import export

    return export(model, out, ExportSettings(**flags))


@takes_flags(GenerateSettings, AnswerSettings)
def generate(
    model: str | Path | LLM | nn.Module,
    prompt: str | None = None,
    *,
    prompt_ids: Sequence[int] | None = None,
    dataset: str | Path | None = None,
    out: str | Path | None = None,
    suffix: str | None = None,
    input: str | None = None,
    stop: str | Sequence[str] = (),
    build: Callable[..., nn.Module] | None = None,
    trust_remote_code: bool = False,
    **flags: Any,
) -> Generation | Answers:
    """Continue a prompt with a trained model, fill in text before a suffix, or answer a data set's prompts.

    For one prompt, this is `load(model).complete(prompt)`, which describe the other arguments.

    Args:
        prompt_ids: Take the place of `prompt`.
        dataset: Takes its place too: a file, folder or data set with a prompt in each row.
        out: The .jsonl file for those rows and their answers. One that was interrupted is continued.
    """
    from forge_lab.recipes.llm import load

    how = AnswerSettings(**{name: flags.pop(name) for name in AnswerSettings.model_fields if name in flags})
    settings, prompts = GenerateSettings(**flags), [each for each in (prompt, prompt_ids) if each is not None]
    if len(prompts) + (dataset is not None) != 1:
        raise ForgeError("Give prompt or prompt_ids, or else dataset, and only one of them.")
    loaded = partial(load, model, build=build, device=settings.device, trust_remote_code=trust_remote_code)
    if dataset is None:
        if out is not None or how.given():
            raise ForgeError(
                "out, samples and batch_size are for a dataset. Give one in place of the prompt."
            )
        return loaded().complete(prompts[0], suffix=suffix, input=input, stop=stop, **flags)
    if suffix is not None or input is not None:
        raise ForgeError("suffix and input are for one prompt. A data set's rows may have a field input.")
    from forge_lab.recipes.answers import answer_dataset, checked_out

    path, llm = checked_out(dataset, out), loaded()
    return answer_dataset(
        llm, dataset, path, settings, how, stop, in_memory=not isinstance(model, str | PathLike)
    )


@takes_flags(EvalSettings)
def eval(
    model: str | Path | LLM | nn.Module, *, build: Callable[..., nn.Module] | None = None, **flags: Any
) -> Evaluation:
    """Score a model on shards, on code, or on tasks of lm-evaluation-harness.

    With none of `data_dir`, `code` and `tasks`, a run is scored on what it held out.

    Args:
        model: Anything that `load` takes. If it names a run, the scores are also stored there.
        build: For a model of your own, the function that builds it.
    """
    from forge_lab.recipes.evaluate import evaluate

    return evaluate(model, EvalSettings(**flags), build=build)


@takes_flags(ChatSettings)
def chat(
    model: str | Path | LLM | nn.Module,
    *,
    build: Callable[..., nn.Module] | None = None,
    trust_remote_code: bool = False,
    **flags: Any,
) -> Chat:
    """Hold a conversation with a model.

    This is `load(model).chat()`. The result's `send(message)` returns each answer.
    """
    from forge_lab.recipes.llm import load

    llm = load(model, build=build, device=ChatSettings(**flags).device, trust_remote_code=trust_remote_code)
    return llm.chat(**flags)


@takes_flags(MigrateSettings)
def migrate(source: str | Path, *, out: str | Path, **flags: Any) -> migration.Report:
    """Port a CUDA file or tree to ROCm, and check it with hipcc.

    Args:
        source: A file, or a folder with all that is under it.
        out: A new or empty folder for the port.
    """
    from forge_lab.recipes.migrate import migrate

    return migrate(source, out, MigrateSettings(**flags))


def _launching(flags: dict[str, Any]) -> LaunchSettings:
    """Take `nproc` and `detach` out of `flags`."""
    return LaunchSettings(**{name: flags.pop(name) for name in LaunchSettings.model_fields if name in flags})


def _train(
    job: Callable[..., FitResult],
    kind: type[TrainSettings],
    role: str,
    start: Any,
    build: Callable[..., nn.Module] | None,
    flags: dict[str, Any],
) -> FitResult | None:
    """Run a training job, here or in new processes. `start` is the model to begin from, and `role` its setting."""
    from forge_lab.launch.trainers import run_job

    how = _launching(flags)
    settings = kind(**flags)
    if isinstance(start, str | PathLike):
        settings = settings.replace(**{role: start})
    elif start is not None:
        from forge_lab.recipes import llm, origins

        loaded = llm.load(start, build=build)
        folder, build = origins.store(loaded.model, loaded.tokenizer, run_of(settings))
        settings = settings.replace(**{role: folder})
    if isinstance(settings, QatSettings) and settings.stage == 2 and not how.in_process:
        from forge_lab.recipes.qat import resolve

        settings = resolve(settings, own_model=bool(build))  # stage 2's folder may be inside run_dir
    result = run_job(partial(job, build=build) if build else job, settings, how)
    if how.detach and not result:
        run = run_of(settings)
        print(f"Training in the background, in {run.path}. It prints to {run.output_path.name} there.")
        print(f"To save and stop, create the file {run.stop_path}.")
    return result
