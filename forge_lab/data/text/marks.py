"""Recognising the marks with which a data set says that an answer is bad, or is not to be trained on."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

# Each of these may also follow "is_". A verdict judges any record, even one of plain text.
_GOOD = ("kto_tag", "chosen", "desirable", "correct", "good", "accepted", "preferred")
_BAD = ("rejected", "undesirable", "incorrect", "wrong", "bad")
# These say something only about an answer: TRL's unpaired and stepwise preferences, and trainers' switches.
_ON = ("label", "labels", "weight", "train", "training", "trainable", "train_detail")
_ON_LOSS = ("loss", "loss_mask", "step_loss_mask")
_OFF = ("mask", "masked")
_MARK = re.compile(f"(?:is_?)?({'|'.join((*_GOOD, *_BAD, *_ON, *_ON_LOSS, *_OFF))})")
_match_mark = lru_cache(maxsize=1024)(_MARK.fullmatch)  # every record has the same few keys
# These may hold a class, the number of an option or a count of votes instead.
MAYBE_CLASSES = frozenset({"label", "labels", "correct", "incorrect", "wrong", "good", "bad"})
CUT_OFF = (
    "gen_length",
    "context",
)  # the values of `finish_reason` with which `generate` marks half an answer
_GRADES = 10  # the most values that a scale such as good, fair and bad may have
_WORDINGS = 3  # the most ways in which the answers of one class may name it


def bad_marks(fields: Mapping[str, Any], *, has_answer: bool = True) -> set[str]:
    """Return the fields of a record or a turn, with normalised keys, that mark it as bad. A missing value does not."""
    return {
        key
        for key, value in fields.items()
        if (name := _match_mark(key))
        and (has_answer or name[1] in (*_GOOD, *_BAD))
        and any(map(_is_true if name[1] in (*_BAD, *_OFF) else _is_false, _values(value)))
    }


def is_mark(key: str) -> bool:
    """Return whether a field with this normalised key may judge a record's answer."""
    return bool(_match_mark(key))


def is_flag(value: Any) -> bool:
    """Return whether a value is true, false, 1, 0 or missing, also as a table spells those."""
    return _value(value) in ("true", "false", 1, 0, "")


def holds_classes(labelled: Iterable[tuple[Any, str]]) -> bool:
    """Return whether a field holds classes and not marks, given its value and the answer in each record.

    Booleans are marks. Numbers and words are classes if there are more than two and none says "bad", or if the
    answers only spell them out: each value has a few answers of its own, which recur.
    """
    answers: defaultdict[float | str, set[str]] = defaultdict(set)
    count = 0
    for label, answer in labelled:
        for value in set(_values(label)) - {""}:
            if value in ("true", "false"):
                return False
            count += 1
            if len(answers[value]) <= _WORDINGS:
                answers[value].add(answer.strip().lower())
        if len(answers) > _GRADES:
            return True
    if len(answers) > 2 and not answers.keys() & set(_BAD):
        return True
    sizes = [len(group) for group in answers.values()]
    distinct = len(set().union(*answers.values()))
    return 0 < distinct == sum(sizes) <= count / 2 and max(sizes) <= _WORDINGS


def _values(value: Any) -> Collection[float | str]:
    """Return a field's value, or those of a list's steps."""
    if isinstance(value, Mapping):  # one span of Axolotl's train_detail
        return _values(value.get("train"))
    if isinstance(value, str) and value.startswith("["):  # a list in a table's cell
        value = re.sub(r"[\[\]]", "", value).split(",")
    return [one for step in value for one in _values(step)] if isinstance(value, list) else [_value(value)]


def _value(value: Any) -> float | str:
    """Return a number, or else a word in lower case. A missing value gives ""."""
    word = "" if value is None else str(value).strip().lower()
    try:
        return float(word.replace(",", "."))
    except ValueError:
        return word


def _is_true(value: float | str) -> bool:
    return value in ("true", "yes", 1)


def _is_false(value: float | str) -> bool:
    return value <= 0 if isinstance(value, float) else value in ("false", "no", *_BAD)
