"""Loss, perplexity and bits per byte on a text, whichever tokenizer encoded it."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forge_lab.data.examples import IGNORE, Row
from forge_lab.data.formats.token_file import check_row
from forge_lab.data.shards import TAIL_SHARE, Shards, token_streams
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.evaluation.scorer import MOST_TOKENS, USUAL_CONTEXT, Scorer, progress_bar
from forge_lab.scores import Score, ratio_with_error


class Text(NamedTuple):
    """Documents to score.

    Attributes:
        name: The task's name in a score.
        description: Which text this is, for the reader of the scores.
        rows: Yields the documents.
        documents: How many there are.
        labelled: Whether each is scored on its own, and only on its labels.
        tokenizer: The one that encoded them, if it is known.
        files: What they are read from.
        cut: Whether the first document lacks its start.
    """

    name: str
    description: str
    rows: Callable[[], Iterator[Row]]
    documents: int
    labelled: bool
    tokenizer: Tokenizer | None
    files: list[Path]
    cut: bool = False


def split_of(shards: Shards, split: str) -> Text:
    """Return the documents of the split `val`, `train` or `all`."""
    chosen = None if split == "all" else split
    count, kind = shards.count_documents(chosen), {"val": "validation ", "train": "training "}.get(split, "")
    return Text(
        shards.path.resolve().name + (f"/{chosen}" if chosen else ""),
        f"{'the' if chosen else 'all'} {count:,} {kind}documents of {shards.path}",
        partial(_rows_from, shards, chosen),
        count,
        shards.labelled,
        shards.tokenizer,
        [shards.path],
    )


def held_out_of(shards: Shards, *, rows: bool = False) -> Text:
    """Return what pretraining holds out: the validation documents or, if there are none, the last tokens.

    With `rows` it is the last whole documents, as for a diffusion model on labelled shards.
    """
    if shards.count_tokens("val") > (0 if rows else 1):
        return split_of(shards, "val")
    ends = np.cumsum(shards.lengths("train"))
    if rows:
        first, skipped = len(ends) - max(1, int(TAIL_SHARE * len(ends))), 0
        what = f"{len(ends) - first:,} documents"
    else:
        train, tail = token_streams(shards)
        first = int(np.searchsorted(ends, len(train), "right"))
        skipped, what = len(train) - int(ends[first - 1] if first else 0), f"{len(tail):,} tokens"
    return split_of(shards, "train")._replace(
        name=f"{shards.path.resolve().name}/held_out",
        description=f"the last {what} of {shards.path}, which training holds out for lack of a validation split",
        rows=partial(_rows_from, shards, "train", first, skipped),
        documents=len(ends) - first,
        cut=skipped > 0,
    )


def _rows_from(shards: Shards, split: str | None, first: int = 0, skipped: int = 0) -> Iterator[Row]:
    """Yield a split's documents from the `first` on, as int64. That one lacks its `skipped` first tokens."""
    for file in shards.files(split):
        for number in range(first, len(file)):
            check_row(row := file[number], shards.vocab_size, shards.path)
            yield Row(*(part[skipped:].astype(np.int64) for part in (row.input_ids, row.labels_or_ids())))
            skipped = 0
        first = max(first - len(file), 0)


def score_text(scorer: Scorer, text: Text) -> list[Score]:
    """Score each token of the documents once, in windows of the context.

    Text is laid end to end, as in pretraining. A labelled document stands alone, and only its labels count.
    """
    settings, tokenizer, theirs = scorer.settings, scorer.tokenizer, text.tokenizer
    width = scorer.longest_row - (0 if settings.context else max(scorer.context - USUAL_CONTEXT, 0))
    retokenise, tokenizer_used = not same_ids(theirs, tokenizer), tokenizer or theirs

    def documents() -> Iterator[Row]:
        for number, row in enumerate(islice(text.rows(), settings.limit)):
            if retokenise and theirs and tokenizer:
                row = _retokenised(row, theirs, tokenizer, cut=text.cut and not number)
            yield row
            bar.update()

    # Special tokens have no bytes, so bits per byte leaves out their loss. A bound cannot be split like that.
    added = tokenizer_used.backend.get_added_tokens_decoder() if tokenizer_used and not scorer.bound else {}
    special = [number for number, token in added.items() if token.special]
    losses, text_losses, tokens, sizes = list[float](), list[float](), list[int](), list[int]()
    with progress_bar(f"Scoring {text.name}", min(text.documents, settings.limit or text.documents)) as bar:
        if text.labelled:
            windows: Iterator[Row] = (
                part for row in documents() for part in _windows([_to_last_label(row)], width)
            )
        else:  # the end token comes before every document in training
            start = Row(
                np.array([tokenizer_used.eos_id] if tokenizer_used and not text.cut else [], np.int64)
            )
            windows = _windows(documents(), width, start)
        while rows := list(islice(windows, max(settings.batch_size, 4 * MOST_TOKENS // width))):
            # Rows with the same ids share a pass, so the special tokens' own loss costs little more.
            specials = [_only_labels(row, special) for row in rows]
            found = scorer.likelihoods(rows + specials)
            for row, of_all, of_specials in zip(rows, found, found[len(rows) :], strict=False):
                scored = 1 + np.flatnonzero(row.labels_or_ids()[1:] != IGNORE)
                targets, previous = row.labels_or_ids()[scored].tolist(), int(row.input_ids[scored[0] - 1])
                losses.append(-of_all.log_prob)
                text_losses.append(of_specials.log_prob - of_all.log_prob)
                tokens.append(len(targets))
                sizes.append(tokenizer_used.count_bytes(targets, previous) if tokenizer_used else 0)
    if not losses:
        raise ForgeError(f"There is no token to score in {text.description}. Choose another split.")

    def score(metric: str, value: float, stderr: float | None, chance: float) -> Score:
        return Score(text.name, metric, value, stderr, chance, len(losses), scorer.bound)

    (loss, error), guess = ratio_with_error(losses, tokens), math.log(scorer.vocab_size)
    perplexity = math.exp(min(loss, 700))
    scores = [
        score("loss", loss, error, guess),
        score("perplexity", perplexity, error and perplexity * error, scorer.vocab_size),
    ]
    if sum(sizes):
        bits, error = ratio_with_error([nats / math.log(2) for nats in text_losses], sizes)
        scores.insert(0, score("bits_per_byte", bits, error, guess / math.log(2) * sum(tokens) / sum(sizes)))
    return scores


def _windows(rows: Iterable[Row], width: int, start: Row | None = None) -> Iterator[Row]:
    """Concatenate rows and cut them into windows. Each begins with the previous window's last token, unscored."""
    ids = labels = start.input_ids if start else np.empty(0, np.int64)
    for row in rows:
        ids, labels = np.r_[ids, row.input_ids], np.r_[labels, row.labels_or_ids()]
        while len(ids) >= width:
            if (labels[1:width] != IGNORE).any():
                yield Row(ids[:width], labels[:width])
            ids, labels = ids[width - 1 :], labels[width - 1 :]
    if (labels[1:] != IGNORE).any():
        yield Row(ids, labels)


def _only_labels(row: Row, kept: list[int]) -> Row:
    """Return the row with every label ignored except the ids in `kept`."""
    labels = row.labels_or_ids()
    return Row(row.input_ids, np.where(np.isin(labels, kept), labels, IGNORE))


def _to_last_label(row: Row) -> Row:
    """Cut a row after its last label. The template's text after it would show a diffusion model where it ends."""
    end = 1 + np.flatnonzero(row.labels_or_ids() != IGNORE).max(initial=0)
    return Row(row.input_ids[:end], row.labels_or_ids()[:end])


def same_ids(old: Tokenizer | None, new: Tokenizer | None) -> bool:
    """Return whether each token of `old` has the same id in `new`, which may have more. None stands for any."""
    return not (old and new) or old.backend.get_vocab().items() <= new.backend.get_vocab().items()


def _retokenised(row: Row, old: Tokenizer, new: Tokenizer, *, cut: bool = False) -> Row:
    """Encode a row's text again with `new`. A new token is scored if its last character was.

    A row that is `cut` begins inside a text, where a space is neither implied nor added.
    End tokens become those of `new`. Other special tokens stand for no text, and are dropped.
    """
    scored = row.labels_or_ids() != IGNORE
    decoder, encoder = (each.piece_backend if cut else each.backend for each in (old, new))
    ids = [] if cut else list(new.begin_ids)
    kept = [False] * len(ids)
    pairs = zip(row.input_ids.tolist(), scored.tolist(), strict=True)
    for is_end, group in groupby(pairs, lambda pair: pair[0] == old.eos_id):
        tokens, flags = map(list, zip(*group, strict=True))
        if is_end:
            ids, kept = ids + [new.eos_id] * len(flags), kept + flags
            continue
        text = decoder.decode(tokens)
        changes = [i for i in range(1, len(flags)) if flags[i] != flags[i - 1]]
        edges = [len(decoder.decode(tokens[:change])) for change in changes]  # in characters
        encoded = encoder.encode(text, add_special_tokens=False)
        runs = np.searchsorted(edges, [end for _, end in encoded.offsets])
        ids, kept = ids + encoded.ids, kept + [flags[0] != bool(run % 2) for run in runs]
    return Row(np.array(ids, np.int64), np.where(kept, ids, IGNORE).astype(np.int64))
