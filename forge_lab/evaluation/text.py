"""Loss, perplexity and bits per byte on shards, whichever tokenizer they were made with."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import numpy as np

from forge_lab.data.examples import IGNORE
from forge_lab.data.formats.token_file import Row, check_row
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.evaluation.scorer import MOST_TOKENS, USUAL_CONTEXT, Scorer, progress_bar
from forge_lab.scores import Score, ratio_with_error


def score_shards(scorer: Scorer, shards: Shards) -> list[Score]:
    """Score each token of the chosen documents once, in windows of the context.

    Text is laid end to end, as in pretraining. A labelled document stands alone, and only its labels count.
    """
    settings, tokenizer, theirs = scorer.settings, scorer.tokenizer, shards.tokenizer
    name = settings.split or ("val" if shards.count_tokens("val") else "all")
    split = None if name == "all" else name
    count = min(shards.count_documents(split), settings.limit or math.inf)
    if name == "all" and not settings.split:
        scorer.notes[f"{shards.path.name} holds no documents out. Scored from all of them"] += int(count)
    retokenise = tokenizer and theirs and not _same_ids(theirs, tokenizer)
    width = scorer.longest_row - (0 if settings.context else max(scorer.context - USUAL_CONTEXT, 0))
    tokenizer_used = tokenizer or theirs

    def documents() -> Iterator[Row]:
        for row in islice(shards.rows(split), settings.limit):
            check_row(row, shards.vocab_size, shards.path)
            row = Row(row.input_ids.astype(np.int64), row.labels_or_ids().astype(np.int64))
            yield _retokenised(row, theirs, tokenizer) if retokenise and theirs and tokenizer else row
            bar.update()

    # Special tokens have no bytes, so bits per byte leaves out their loss. A bound cannot be split like that.
    added = tokenizer_used.backend.get_added_tokens_decoder() if tokenizer_used and not scorer.bound else {}
    special = [number for number, token in added.items() if token.special]
    losses, text_losses, tokens, sizes = list[float](), list[float](), list[int](), list[int]()
    with progress_bar(f"Scoring {shards.path.name}", int(count)) as bar:
        if shards.labelled:
            windows: Iterator[Row] = (
                part for row in documents() for part in _windows([_to_last_label(row)], width)
            )
        else:  # the end token comes before every document in training
            start = Row(np.array([tokenizer_used.eos_id] if tokenizer_used else [], np.int64))
            windows = _windows(documents(), width, start)
        while rows := list(islice(windows, max(settings.batch_size, 4 * MOST_TOKENS // width))):
            # Rows with the same ids share a pass, so the special tokens' own loss costs little more.
            specials = [_only_labels(row, special) for row in rows]
            found = scorer.likelihoods(rows + specials)
            for row, of_all, of_specials in zip(rows, found, found[len(rows) :], strict=False):
                targets = [token for token in row.labels_or_ids()[1:].tolist() if token != IGNORE]
                losses.append(-of_all.log_prob)
                text_losses.append(of_specials.log_prob - of_all.log_prob)
                tokens.append(len(targets))
                sizes.append(tokenizer_used.count_bytes(targets) if tokenizer_used else 0)
    if not losses:
        raise ForgeError(f"{shards.path} has no token to score among {name} documents. Choose another split.")

    def score(metric: str, value: float, stderr: float | None, chance: float) -> Score:
        task = shards.path.resolve().name + (f"/{split}" if split else "")
        return Score(task, metric, value, stderr, chance, len(losses), scorer.bound)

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


def _same_ids(old: Tokenizer, new: Tokenizer) -> bool:
    """Return whether each token of `old` has the same id in `new`, which may have more tokens."""
    return old.backend.get_vocab().items() <= new.backend.get_vocab().items()


def _retokenised(row: Row, old: Tokenizer, new: Tokenizer) -> Row:
    """Encode a row's text again with `new`. A new token is scored if its last character was.

    End tokens become those of `new`. Other special tokens stand for no text, and are dropped.
    """
    scored = row.labels_or_ids() != IGNORE
    ids, kept = list(new.begin_ids), [False] * len(new.begin_ids)
    pairs = zip(row.input_ids.tolist(), scored.tolist(), strict=True)
    for is_end, group in groupby(pairs, lambda pair: pair[0] == old.eos_id):
        tokens, flags = map(list, zip(*group, strict=True))
        if is_end:
            ids, kept = ids + [new.eos_id] * len(flags), kept + flags
            continue
        text = old.backend.decode(tokens)
        changes = [i for i in range(1, len(flags)) if flags[i] != flags[i - 1]]
        edges = [len(old.backend.decode(tokens[:change])) for change in changes]  # in characters
        encoded = new.backend.encode(text, add_special_tokens=False)
        runs = np.searchsorted(edges, [end for _, end in encoded.offsets])
        ids, kept = ids + encoded.ids, kept + [flags[0] != bool(run % 2) for run in runs]
    return Row(np.array(ids, np.int64), np.where(kept, ids, IGNORE).astype(np.int64))
