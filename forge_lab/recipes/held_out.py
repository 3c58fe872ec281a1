"""Choosing the text that `eval` scores by default: what a run held out, and never what it trained on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from forge_lab.data.examples import IGNORE, Example, Row, TrainingData
from forge_lab.data.feedback import Fork
from forge_lab.data.mix import mixed_data
from forge_lab.data.old_rules import ALL_RULES
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.evaluation.text import Text, held_out_of, same_ids, split_of
from forge_lab.models.files import ModelFiles
from forge_lab.recipes import qat, tune
from forge_lab.recipes.loading import run_behind
from forge_lab.runs import Run
from forge_lab.settings import QatSettings, TuneSettings
from forge_lab.training.resume import settle

SAMPLE = 32  # documents that are looked for in a run's training data
REPEATED_SHARE = 0.25  # of them. Unrelated corpora share fewer, such as licences
DISTINCT_ANSWER = 40  # characters. An answer this long identifies its conversation, whatever the layout


def text_of(run: Run, split: str | None = None) -> list[Text]:
    """Return what a run held out, or its split `train` or `all`: one part for each folder of a mix."""
    try:
        data = _data_of(run)
    except ForgeError as error:
        raise ForgeError(
            f"Cannot find the text of {run.path}. {error} Or give data_dir, tasks or code."
        ) from None
    return data.split(split) if split in ("train", "all") else data.held_out()


def unseen_text(
    files: ModelFiles | None, tokenizer: Tokenizer | None, shards: Shards, *, whole: bool
) -> list[Text]:
    """Return what to score of `shards`, or instead of them if they repeat the model's training text.

    Args:
        files: The model. If it is a run's checkpoint or export, the runs that it continues count too.
        tokenizer: The model's tokenizer.
        shards: What the user named.
        whole: Score all of the shards if they have no validation split and the model has not seen them.
    """
    chosen = split_of(shards, "val" if shards.count_tokens("val") > 1 else "all")
    (runs, first), doubt = _lineage(files.name if files else ""), ""
    # A model of unknown origin has no record of its training, but it has the tokenizer of its shards.
    if Path(first).is_absolute() and same_ids(shards.tokenizer, tokenizer):
        doubt = f"{first} leads to no run, so there is no record of what it trained on."
    for trained in runs:
        try:
            data = _data_of(trained, shards)
        except ForgeError as error:
            doubt = doubt or str(error)
            continue
        if own := data.held_out(shards):
            return own
        if data.repeats(chosen):
            reason = f"{shards.path} repeats the training text of {trained.path}, so this is scored instead"
            return [text._replace(description=f"{text.description}. {reason}") for text in data.held_out()]
    if shards.count_tokens("val") > 1 or (whole and not doubt):
        return [chosen]
    if shards.labelled:  # each job holds out other rows
        raise ForgeError(
            f"{shards.path} has no validation split. {doubt} Set split to all to score every row."
        )
    return [held_out_of(shards)]


@dataclass
class _Windows:
    """The shards of pretraining, or of ternary training's stage 1."""

    folders: list[Shards]
    diffusion: bool

    def held_out(self, given: Shards | None = None) -> list[Text]:
        """Return the held-out text. With `given` shards, only theirs, and none unless the run trained on them."""
        folders = self.folders
        if given:
            folders = [given] if given.fingerprint in (shards.fingerprint for shards in folders) else []
        texts = [held_out_of(shards, rows=self.diffusion and shards.labelled) for shards in folders]
        return _named_apart(folders, texts)

    def split(self, split: str) -> list[Text]:
        """Return the documents of the split `train` or `all`."""
        return _named_apart(self.folders, [split_of(shards, split) for shards in self.folders])

    def repeats(self, text: Text) -> bool:
        """Return whether the run trained on much of `text`."""
        sample = _sample(text)
        return _much_of(sample, (key for shards in self.folders for key in _keys_like(sample, text, shards)))


@dataclass
class _Conversations:
    """The examples of tuning, or of ternary training's stage 2."""

    run: Run
    data: TrainingData
    source: str
    fingerprint: str | None  # of the source, if it is shards

    def held_out(self, given: Shards | None = None) -> list[Text]:
        """Return the held-out text. With `given` shards, none unless the run trained on them."""
        if given and given.fingerprint != self.fingerprint:
            return []
        if self.run.settings().get("method") == "grpo":
            raise ForgeError(
                f"{self.run.path} learnt from a reward, so it has no answers to score, and its log has the held-out "
                "reward. Give data_dir, tasks or code."
            )
        if not (rows := self._unseen()):
            raise ForgeError(
                f"{self.run.path} trained on all of {self.source}, and held nothing out. Give data_dir other "
                "shards, or set split to all to score the training text."
            )
        return [self._text(rows, "held_out", "held out")]

    def split(self, split: str) -> list[Text]:
        """Return the training examples and, if `split` is `all`, the held-out ones."""
        if split == "all":
            return [self._text([*self._trained(), *self._unseen()], split, "trained on or held out")]
        return [self._text(list(self._trained()), split, "trained on")]

    def repeats(self, text: Text) -> bool:
        """Return whether the run trained on much of `text`."""
        tokenizer = text.tokenizer and self.data.tokenizer
        return _much_of(_sample(text), (_key(row, tokenizer, labelled=True) for row in self._trained()))

    def _text(self, rows: list[Row], part: str, use: str) -> Text:
        description = f"the {len(rows):,} examples of {self.source} that {self.run.path} {use}"
        name, files = f"{Path(self.source).name}/{part}", [Path(self.source)]
        return Text(name, description, rows.__iter__, len(rows), True, self.data.tokenizer, files)

    def _unseen(self) -> list[Row]:
        """Return the validation examples, without any that the run also trained on."""
        trained = {hash(row.input_ids.tobytes()) for row in self._trained()}
        rows = (row_of(self.data.val[index]) for index in range(len(self.data.val)))
        return [row for row in rows if hash(row.input_ids.tobytes()) not in trained]

    def _trained(self) -> Iterator[Row]:
        examples = (self.data.train[index] for index in range(len(self.data.train)))
        return (row_of(example) for example in examples if (example.targets != IGNORE).any())


def row_of(example: Example | Fork) -> Row:
    """Return a next-token example as a labelled row, which ends with its last target. Of a pair, the chosen."""
    if isinstance(example, Fork):
        example = Example(*(part[example.branches < 2] for part in example[:2]))
    ids = np.r_[example.input_ids, example.targets[-1:][example.targets[-1:] != IGNORE]]
    return Row(ids, np.r_[IGNORE, example.targets][: len(ids)])


def _named_apart(folders: list[Shards], texts: list[Text]) -> list[Text]:
    """Return a text of each folder. If two folders have one name, the texts are named by their whole paths."""
    if len({shards.path.name for shards in folders}) == len(folders):
        return texts
    return [t._replace(name=f"{s.path.parent}/{t.name}") for s, t in zip(folders, texts, strict=True)]


def _lineage(source: str) -> tuple[list[Run], str]:
    """Return the run behind a model, the run that it began from, and so on, and the model that the first began from.

    That model is a path, a name on the Hub, or "" for random weights.
    """
    runs: dict[Path, Run] = {}
    while Path(source).is_absolute() and (run := run_behind(Path(source))) and run.path.resolve() not in runs:
        runs[run.path.resolve()] = run
        settings = (run.record() or {})["settings"]
        source = settings.get("init") or settings.get("model") or ""
    return list(runs.values()), source


def _data_of(run: Run, given: Shards | None = None) -> _Windows | _Conversations:
    """Open the data that a run trained on, or raise if it is gone or has changed. `given` may be a copy of it."""
    record = run.record() or {}
    stored, expected = record["settings"], record["data"]["fingerprint"]
    diffusion = stored.get("objective") == "diffusion"
    if given and given.fingerprint == expected:
        return _Windows([given], diffusion)
    if record["job"] == "tune" or stored.get("stage") == 2:
        if given and not given.labelled:
            return _Windows([], diffusion)  # plain text repeats no conversation
        if (examples := _conversations(run, record["job"], given)).data.fingerprint == expected:
            return examples
    elif stored.get("mix") or stored.get("data_dir"):
        for rules in ALL_RULES:
            folders = [rules.shards(path) for path in stored.get("mix") or [stored["data_dir"]]]
            if _fingerprint(folders, stored.get("mix")) == expected:
                return _Windows(folders, diffusion)
    else:
        raise ForgeError(f"{run.path} records no shards that it trained on.")
    raise ForgeError(f"The data that {run.path} trained on has changed since. Restore it.")


def _fingerprint(folders: list[Shards], mix: dict[str, float] | None) -> str:
    """Return what a run on these shards records."""
    if not mix:
        return folders[0].fingerprint
    parts = {shards.path: TrainingData([], [], 0, None, shards.fingerprint) for shards in folders}
    return mixed_data(parts, dict(zip(parts, mix.values(), strict=True))).fingerprint


def _conversations(run: Run, job: str, given: Shards | None) -> _Conversations:
    """Load a run's examples as its trainer does."""
    if job == "tune":
        tuning = settle(TuneSettings(run_dir=run.path, resume=True))
        return _Conversations(run, tune.load_data(tuning), tuning.dataset or "migration_pairs", None)
    settings = settle(QatSettings(run_dir=run.path, resume=True))
    shards = given if given and not Path(settings.data_dir or "").exists() else Shards(str(settings.data_dir))
    data = qat.load_data(settings.replace(data_dir=shards.path))
    return _Conversations(run, data, str(shards.path), shards.fingerprint)


def _key(row: Row, tokenizer: Tokenizer | None, *, labelled: bool) -> str:
    """Return a text that identifies a document, whichever tokenizer encoded it."""
    if tokenizer is None:
        return str(row.input_ids.tolist())
    if labelled:
        answer = tokenizer.backend.decode(row.input_ids[row.labels_or_ids() != IGNORE].tolist()).strip()
        if len(answer) >= DISTINCT_ANSWER:
            return answer
    text = tokenizer.backend.decode(row.input_ids.tolist())
    return text.strip() if labelled else text


def _sample(text: Text) -> list[str]:
    """Return the keys of documents from all parts of `text`."""
    rows = islice(text.rows(), 0, None, -(-text.documents // SAMPLE) or 1)
    return [_key(row, text.tokenizer, labelled=text.labelled) for row in rows]


def _keys_like(sample: list[str], text: Text, shards: Shards) -> Iterator[str]:
    """Yield the keys of the training documents that could be in `sample`. Of plain text, few have the right length."""
    if shards.labelled != text.labelled:
        return
    tokenizer, lengths = text.tokenizer and shards.tokenizer, None
    if tokenizer and not shards.labelled:
        added = range(len(tokenizer.begin_ids) + 2)  # begin and end tokens
        lengths = [len(ids) + count for ids in tokenizer.encode_batch(sample) for count in added]
    elif not shards.labelled:
        lengths = [key.count(",") + 1 for key in sample]
    for file in shards.files("train"):
        fits = np.isin(np.diff(file.boundaries), lengths) if lengths else np.ones(len(file), bool)
        for number in np.flatnonzero(fits).tolist():
            yield _key(file[number], tokenizer, labelled=shards.labelled)


def _much_of(sample: list[str], trained: Iterable[str]) -> bool:
    found = set(sample).intersection(trained)
    return sum(key in found for key in sample) >= max(REPEATED_SHARE * len(sample), 1)
