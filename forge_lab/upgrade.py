"""Bringing what an earlier release stored up to date, as it is read."""

from typing import Any

# For each job, the settings that a run may be too old to have recorded, where it behaved unlike today's default.
UNRECORDED: dict[str, dict[str, Any]] = {
    "pretrain": {"recipe": "classic"},
    "sorting": {"task": "sorting"},
    "tune": {"balance_weight": 0.0},
}


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json with what its release did not record."""
    settings = {"muon_momentum": 0.95} | UNRECORDED.get(record["job"], {}) | record["settings"]
    if settings.pop("val_steps", None):  # a count of batches
        settings["val_examples"] = record["data"].get("val_examples") or 1
    if "planned" not in record:  # it keeps its schedule, however long it gets
        record = record | {"planned": [], "other_defaults": True}
    return record | {"settings": settings}


def others_may_rely_on(state: dict[str, Any]) -> bool:
    """Return whether a checkpoint's state is from a release whose runs kept no copy of the weights they began from.

    They began from a run's best checkpoint, so the best of these is never pruned.
    """
    return "code" not in state
