"""Bringing what an earlier release stored up to date, as it is read.

Besides this file, only data/old_rules.py knows that there were older records. It rebuilds their runs' data.
"""

import math
from typing import Any

# For each job, the settings that a run may be too old to have recorded, where it behaved unlike today's default.
_UNRECORDED: dict[str, dict[str, Any]] = {
    "pretrain": {"recipe": "classic"},
    "sorting": {"task": "sorting"},
    "tune": {"balance_weight": 0.0},
}
_UNRECORDED_IN_ANY_JOB = {"muon_momentum": 0.95, "embedding_lr": None}


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json with what its release did not record."""
    settings = _UNRECORDED_IN_ANY_JOB | _UNRECORDED.get(record["job"], {}) | record["settings"]
    if settings.pop("val_steps", None):  # a count of batches
        settings["val_examples"] = record["data"].get("val_examples") or 1
    if "planned" not in record:
        # Such a run keeps its schedule, however long it gets. It also passes on its settings without `resume`,
        # since the command that made it would now get other defaults, and so be refused.
        record = record | {"planned": [], "always_inherited": True}
    return record | {"settings": settings}


def upgrade_row(row: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Return a row of a run's log with its count of tokens, which the first release did not log.

    It is known only where every example has the same length.
    """
    settings = record["settings"]
    if "tokens" in row or record["job"] not in ("pretrain", "qat") or settings.get("stage") == 2:
        return row
    per_step = math.prod(settings.get(name) or 0 for name in ("batch_size", "grad_accum", "context"))
    return row | {"tokens": row["step"] * per_step} if per_step else row


def others_may_rely_on(state: dict[str, Any]) -> bool:
    """Return whether a checkpoint's state is from a release whose runs kept no copy of the weights they began from.

    They began from a run's best checkpoint, so the best of these is never pruned.
    """
    return "code" not in state
