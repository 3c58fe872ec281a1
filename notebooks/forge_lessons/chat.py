"""Notebook 09: what it tunes at each preset's size, and its models' scores side by side."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from forge_lab.data import Corpus, Examples, Layout, Shards, Tokenizer, TrainingData, next_token_data
from forge_lab.data.shards import MANIFEST
from forge_lab.errors import ForgeError
from forge_lab.presets import INSTRUCTIONS
from forge_lab.recipes import origins, qat, tune
from forge_lab.recipes.convert import convert
from forge_lab.recipes.evaluate import evaluate
from forge_lab.recipes.held_out import row_of, text_of
from forge_lab.recipes.loading import find_model, model_folder
from forge_lab.recipes.tune_base import pretrained_run
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run, run_of
from forge_lab.scores import Score
from forge_lab.settings import (
    ConvertSettings,
    EvalSettings,
    QatSettings,
    TrainSettings,
    TuneSettings,
)
from forge_lab.storage import atomic_write
from forge_lab.training.resume import record_if_used, settle
from forge_lab.widgets import Table
from forge_lessons import ternary
from forge_lessons.settings import ComparisonSettings

SHORTEST_CONTEXT = 256  # for tuning, because few conversations fit in the smoke model's context
_PER_TOKEN = ("loss", "perplexity")  # metrics that cannot be compared between tokenizers


class _Preset(NamedTuple):
    """The size of notebook 09's work at one preset."""

    conversations: int | None  # how many of the preset's instructions to tune on; None takes all
    tuning: dict[str, Any]
    ternary_steps: int  # if notebook 05 has left no run
    rows: int  # how many rows of held-out text, and of held-out answers, to score
    comparison: dict[str, Any]


PRESETS = {
    "smoke": _Preset(200, {"batch_size": 4, "grad_accum": 1}, 4, 12, {"reference": None}),
    "cpu": _Preset(
        None,
        {"batch_size": 8, "max_steps": 150, "val_examples": 32},
        100,
        24,
        {"tasks": "arc_easy", "limit": 100},
    ),
    "gpu": _Preset(
        50_000,
        {"batch_size": 16, "grad_accum": 2, "epochs": 1},
        500,
        256,
        {"tasks": "arc_easy,piqa,hellaswag,lambada_openai"},
    ),
}


def plan_tuning(
    settings: TrainSettings, comparison: ComparisonSettings, workspace: Workspace
) -> TuneSettings:
    """Return the settings for tuning notebook 04's model in full. A very small one is trained if there is none.

    A run that was tuned from earlier weights of that model is renamed, so that a new one takes its place.
    """
    name = f"{settings.run_name}_{tune.FULL_RUN_NAME}" if settings.run_name else tune.FULL_RUN_NAME
    chosen = workspace.with_run_dir(TuneSettings(**settings.given(), full=True), name)
    if comparison.conversations:
        chosen = chosen.replace(dataset=comparison.conversations)
    record = record_if_used(run := run_of(chosen))
    base = Path(record["settings"]["model"]) if record else pretrained_run(workspace, chosen)
    if Run(base).exists() and (state := Run(base).status()["state"]) != "finished":
        raise ForgeError(f"The base, {base}, has not finished: it is {state}. Finish it with notebook 04.")
    if record and chosen.resume and _is_outdated(run, base):
        ternary.set_aside(run, "The base has other weights now, so tuning begins again.")
        record = None
    if not record:
        context = min(max(_trained_with(base)["context"], SHORTEST_CONTEXT), tune.CONTEXT)
        defaults = {"model": base, "context": context} | PRESETS[workspace.preset].tuning
        chosen = settle(chosen, defaults)
        chosen = chosen.replace(dataset=chosen.dataset or _preset_conversations(base, context, workspace))
    if Run(base).checkpoints() and (chosen.resume or not record):
        origins.pin(run, "init", find_model(base).folder)
    return tune.resolve(chosen, workspace)


def ternary_model(settings: TuneSettings, workspace: Workspace) -> Path:
    """Return the best checkpoint of notebook 05's stage 1, if that has finished and began from the base as it is now.

    Otherwise a short ternary run is trained, once for each state of the base.
    """
    if _is_outdated(run_of(settings), base := Path(str(settings.model))):
        raise ForgeError(
            f"{base} has changed since {settings.run_dir} was tuned from it. Run all cells again."
        )
    start = find_model(base, best=True)
    for name in (f"{settings.run_name}_{ternary.RUN_NAME}", ternary.RUN_NAME):
        run = Run(workspace.run_dir(name) / "qat")
        if run.status()["state"] == "finished" and origins.pinned(run, "init") == start.fingerprint:
            return qat.starting_point(run.path)
    chosen = QatSettings(
        run_dir=workspace.run_dir(f"{base.name}_{start.fingerprint[:8]}_short_{ternary.RUN_NAME}"),
        init=base,
        data_dir=_text_of(base),
        max_steps=PRESETS[workspace.preset].ternary_steps,
        resume=True,
        device=settings.device,
    )
    result = qat.qat(qat.resolve(chosen, workspace))
    if result.state != "finished":
        raise ForgeError(f"Ternary training stopped at step {result.step}. Run this cell again to continue.")
    return qat.starting_point(result.run.path)


def held_out(settings: TuneSettings, data: TrainingData, workspace: Workspace) -> list[Path]:
    """Return shards of the text that pretraining held out, and of the conversations that tuning held out.

    Each row is one validation example, so every model is scored on the same stretches of text.
    """
    base, count = Path(str(settings.model)), PRESETS[workspace.preset].rows
    text = next_token_data(Shards(_text_of(base)), _trained_with(base)["context"], seed=0).val
    tokenizer = find_model(base).folder
    sets = {"text": text, "answers": data.val}
    return [
        _as_shards(examples, count, tokenizer, name, workspace)
        for name, examples in sets.items()
        if len(examples)
    ]


def compare(
    models: Mapping[str, str | Path],
    shards: Iterable[Path],
    comparison: ComparisonSettings,
    workspace: Workspace,
    device: str = "auto",
) -> tuple[dict[str, list[Score]], list[str]]:
    """Score each model and the reference model. Return the scores by name, and notes on what was left out.

    Args:
        models: Each model's name in the table, and its run, folder or name on the Hub.
        shards: Folders of held-out rows, such as those of `held_out`.
        comparison: The reference model, and the tasks to score besides `shards`.
        workspace: Supplies the preset's defaults and the seed.
        device: Where the models compute.
    """
    given = comparison.with_defaults(PRESETS[workspace.preset].comparison)
    common = {"device": device, "seed": workspace.seed, "run_code": given.run_code}
    jobs = [EvalSettings(data_dir=folder, split="all", **common) for folder in shards]
    if given.tasks:
        names = {"tasks", "include_path", "num_fewshot", "limit"}
        jobs.append(EvalSettings(**given.model_dump(include=names), **common))
    if given.code:
        jobs.append(EvalSettings(code=given.code, limit=given.limit, **common))
    scores, notes = dict[str, list[Score]](), list[str]()
    reference = {Path(given.reference).name: given.reference} if given.reference else {}
    for name, source in {**models, **reference}.items():
        try:
            model_folder(source)  # fetches its weights
        except ForgeError as error:
            notes.append(f"{name} is left out. {error}")
            continue
        for job in list(jobs):
            try:
                evaluation = evaluate(source, job)
            except ForgeError as error:
                if job.data_dir:
                    raise
                first_try = bool(job.tasks) and name == next(iter(models))
                notes.append(f"No {job.tasks or job.code}{'' if first_try else f' for {name}'}. {error}")
                if first_try:  # the harness or its data is missing, for every model
                    jobs.remove(job)
                continue
            # Count examples. A score of text counts windows, whose number depends on the model's context.
            rows = Shards(job.data_dir).count_documents() if job.data_dir else 0
            scores.setdefault(name, []).extend(replace(s, count=rows or s.count) for s in evaluation.scores)
            # The first note on shards says which text they are, and the notebook has said that.
            notes += [f"{name}: {note}" for note in evaluation.notes[bool(job.data_dir) :]]
    return scores, notes


def _is_outdated(run: Run, base: Path) -> bool:
    """Return whether `run` was tuned from other weights than those that `base` has now."""
    return bool(Run(base).checkpoints()) and not origins.began_from(run, find_model(base).folder)


def _trained_with(run_dir: Path) -> dict[str, Any]:
    """Return the settings that a run has stored."""
    if (record := Run(run_dir).record()) is None:
        raise ForgeError(f"The run {run_dir} is gone. Restore it, or choose a new run_name.")
    return record["settings"]


def _text_of(base: Path) -> Path:
    """Return the shards that a run was pretrained on, or the largest part of its mix."""
    settings = _trained_with(base)
    text_of(Run(base))  # raises if they have changed since
    return Path(settings.get("data_dir") or max(settings["mix"], key=settings["mix"].get))


def _preset_conversations(base: Path, context: int, workspace: Workspace) -> Path:
    """Return a JSON Lines file of the preset's first instructions that fit in `context`, writing it once."""
    tokenizer = Tokenizer.from_pretrained(find_model(base).folder)
    path = workspace.shards_dir.with_name(f"{workspace.preset}_chats_{tokenizer.sha256[:8]}_{context}.jsonl")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        corpus: Iterable[Any] = Corpus([INSTRUCTIONS[workspace.preset][0]])
        encode = Layout(tokenizer).format.encode_batch
        fitting = (turns for turns in corpus if len(encode([turns])[0].input_ids) <= context)
        with atomic_write(path) as file:
            for turns in islice(fitting, PRESETS[workspace.preset].conversations):
                messages = [{"role": turn.role, "content": turn.content} for turn in turns]
                file.write(json.dumps({"messages": messages}).encode() + b"\n")
    return path


def _as_shards(examples: Examples, count: int, tokenizer: Path, name: str, workspace: Workspace) -> Path:
    """Store the first `count` examples as labelled shards, in a folder named after their content."""
    rows = (row_of(examples[index]) for index in range(min(count, len(examples))))
    lines = [
        json.dumps({"input_ids": row.input_ids.tolist(), "labels": row.labels_or_ids().tolist()}) + "\n"
        for row in rows
    ]
    content = "".join(lines).encode()
    digest = hashlib.sha256(content + Tokenizer.from_pretrained(tokenizer).sha256.encode()).hexdigest()[:8]
    folder = workspace.shards_dir.with_name(f"{workspace.preset}_held_out_{digest}") / name
    if not (folder / MANIFEST).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not (records := folder.with_suffix(".jsonl")).exists():
            with atomic_write(records) as file:
                file.write(content)
        convert([records], folder, ConvertSettings(tokenizer=tokenizer, val_fraction=0))
    return folder


def comparison_table(models: Mapping[str, Sequence[Score]], notes: Sequence[str] = ()) -> Table:
    """Tabulate each named model's scores in a column, with a row for each task and metric and `notes` below."""
    rows = [
        [
            task,
            metric,
            *(scores.get(name, "-") for name in models),
            "-" if chance is None else f"{chance:.3f}",
            f"{next(iter(scores.values())).count:,}",
        ]
        for (task, metric), (scores, chance) in _group_by_metric(models).items()
    ]
    return Table(["task", "metric", *models, "chance", "examples"], rows, notes)


def comparison_chart(models: Mapping[str, Sequence[Score]]) -> Figure:
    """Plot a panel for each task and metric: a bar with its standard error for each model, and a line at chance."""
    measures, names = _group_by_metric(models), list(models)
    columns = min(len(measures), 3)
    rows = -(-len(measures) // columns)
    figure = Figure(figsize=(11, rows * (1.1 + 0.35 * len(names))), dpi=96, layout="constrained")
    for number, ((task, metric), (scores, chance)) in enumerate(measures.items()):
        axes = figure.add_subplot(rows, columns, number + 1)
        for name, score in scores.items():
            place = names.index(name)
            axes.barh(place, score.value, xerr=score.stderr, color=f"C{place}", capsize=3)
        if chance:
            axes.axvline(chance, color="grey", linestyle="--")
        axes.set_yticks(range(len(names)), names if number % columns == 0 else [], parse_math=False)
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.set_title(task, fontsize=10, parse_math=False)
        lower = metric == "bits_per_byte" or "perplexity" in metric
        axes.set_xlabel(metric + " (lower is better)" * lower + "; dashed: chance" * bool(chance), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _group_by_metric(
    models: Mapping[str, Sequence[Score]],
) -> dict[tuple[str, str], tuple[dict[str, Score], float | None]]:
    """Map each (task, metric) to every model's score, and the first model's chance level."""
    measures: dict[tuple[str, str], tuple[dict[str, Score], float | None]] = {}
    for name, scores in models.items():
        by_bytes = {score.task for score in scores if score.metric == "bits_per_byte"}
        for score in scores:
            if not (score.task in by_bytes and score.metric in _PER_TOKEN):
                measures.setdefault((score.task, score.metric), ({}, score.chance))[0][name] = score
    return measures
