"""Recognising the marks with which a data set says that an answer is bad, or is not to be trained on."""

from collections.abc import Mapping
from typing import Any

# TRL's unpaired and stepwise preferences, LLaMA-Factory's, and the switches that trainers read on a turn.
_FALSE_IF_BAD = frozenset(
    {"label", "labels", "kto_tag", "chosen", "desirable", "correct", "is_correct"}
    | {"weight", "train", "training", "trainable", "train_detail", "loss", "loss_mask", "step_loss_mask"}
)
_TRUE_IF_BAD = frozenset({"rejected", "mask", "masked"})
_BAD_WORDS = ("false", "no", "bad", "rejected", "undesirable", "incorrect", "wrong")


def is_marked_bad(fields: Mapping[str, Any]) -> bool:
    """Return whether a record or a turn, with normalised keys, has such a mark. A missing value is none."""
    marks = fields.keys() & (_FALSE_IF_BAD | _TRUE_IF_BAD)
    if marks >= {"chosen", "rejected"}:  # a pair of answers, either of which may be "No" or "0"
        marks -= {"chosen", "rejected"}
    if "input_ids" in fields:
        marks -= {"labels", "loss_mask", "mask"}  # these have a value for each token
    return any(
        str(fields[name]).strip().lower() in ("true", "1") if name in _TRUE_IF_BAD else _is_bad(fields[name])
        for name in marks
    )


def _is_bad(value: Any) -> bool:
    """Return whether a value is false, 0 or below, or says so as text. A list is bad if any of its steps is."""
    if isinstance(value, list):
        return any(map(_is_bad, value))
    if isinstance(value, Mapping):  # one span of Axolotl's train_detail
        return _is_bad(value.get("train"))
    if isinstance(value, str) and value.startswith("["):  # a list in a table's cell
        return any(map(_is_bad, value.strip("[]").replace("[", "").split(",")))
    word = str(value).strip().lower()
    try:
        return float(word.replace(",", ".")) <= 0
    except ValueError:
        return word in _BAD_WORDS
