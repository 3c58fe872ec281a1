"""`forge-lab eval`: load the data and the model, score it, and keep the scores with its run."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab.data.shards import Shards
from forge_lab.errors import ForgeError
from forge_lab.evaluation import Scorer
from forge_lab.evaluation.code import load_problems, score_code
from forge_lab.evaluation.text import Text, score_text, split_of
from forge_lab.models.interface import Builder
from forge_lab.paths import user_path
from forge_lab.recipes.held_out import text_of, unseen_text
from forge_lab.recipes.infill import fim_settings_of
from forge_lab.recipes.llm import LLM, load
from forge_lab.recipes.loading import find_model, run_behind
from forge_lab.scores import Score, record_scores
from forge_lab.settings import EvalSettings, FimSettings

logger = logging.getLogger(__name__)


@dataclass
class Evaluation:
    """A model's scores. `results` are the harness's own, and `notes` what a reader of the scores should know."""

    model: str
    scores: list[Score] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([*(f"{score.task}, {score.metric}: {score}" for score in self.scores), *self.notes])


def evaluate(
    source: str | Path | LLM | nn.Module, settings: EvalSettings, *, build: Builder | None = None
) -> Evaluation:
    """Score a model. If `source` names a run or its checkpoint, the scores are also saved in the run's folder.

    Args:
        source: Anything that `load` takes. A model in memory may have been changed, so its scores are not saved.
        settings: What to score on (`data_dir`, `tasks`, `code`), and how. With none of them, a run is scored on
            what it held out.
        build: For a model of your own, the function that built it for training.
    """
    # The data comes first, so that a mistake shows before a large model is loaded.
    model = load(source) if isinstance(source, LLM | nn.Module) else find_model(source)
    files = model.files if isinstance(model, LLM) else model
    run = run_behind(files.folder) if files else None
    checkpoint = files.folder.resolve() if files and files is model else None
    shards, texts = Shards(settings.data_dir) if settings.data_dir else None, list[Text]()
    if not (shards or settings.tasks or settings.code):
        if not run:
            raise ForgeError("There is nothing to score on. Give data_dir, tasks or code.")
        texts = text_of(run, settings.split)
    names = filter(None, map(str.strip, (settings.code or "").split(",")))
    problems = {name: load_problems(name) for name in names}
    if settings.tasks:
        from forge_lab.evaluation.harness import Tasks  # an optional dependency

        tasks = Tasks(settings)
    llm = load(model, build=build, device=settings.device, trust_remote_code=settings.trust_remote_code)
    scorer = Scorer(llm.model, llm.tokenizer, settings)
    evaluation = Evaluation(files.name if files else repr(llm))
    if shards and settings.split in ("train", "all"):
        texts = [split_of(shards, settings.split)]
    elif shards:
        texts = unseen_text(files, llm.tokenizer, shards, whole=not settings.split)
    infills = not scorer.bound and any(some[0].suffix is not None for some in problems.values())
    fim = fim_settings_of(llm.folder) if infills else FimSettings()

    def keep(scores: list[Score], data: list[Path]) -> None:
        """Save the scores of one part at once, so that a later failure does not lose them."""
        evaluation.scores += scores
        if run and checkpoint and checkpoint in run.checkpoints():
            given = settings.model_dump(mode="json", exclude_unset=True)
            try:
                record_scores(run.path, checkpoint, scores, given, data)
            except OSError as error:
                logger.warning("The scores cannot be kept in %s (%s).", run.path, error.strerror)

    for name, some in problems.items():
        keep(score_code(scorer, Path(name).name.partition(".json")[0], some, fim), [user_path(name)])
    for text in texts:
        keep(score_text(scorer, text), text.files)
        limited = (
            f"the first {settings.limit:,} of " if (settings.limit or text.documents) < text.documents else ""
        )
        evaluation.notes.append(f"{text.name} is {limited}{text.description}.")
    if settings.tasks:
        scores, evaluation.results = tasks.score(scorer)
        keep(scores, tasks.files())

    evaluation.notes += [f"{note}: {count:,}." for note, count in (+scorer.notes).items()]
    if any(score.bound for score in evaluation.scores):
        evaluation.notes.append(
            "A diffusion model gives a bound on the likelihood: ≤ marks an upper bound, and * a score from bounds."
        )
    if problems and not settings.run_code:
        evaluation.notes.append("pass@k needs run_code, which runs the generated code, and not in a sandbox.")
    return evaluation
