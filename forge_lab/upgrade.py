"""Bringing what an earlier release stored up to date, as it is read."""

from typing import Any

# For each job, the settings that a run may be too old to have recorded, where it behaved unlike today's default.
UNRECORDED: dict[str, dict[str, Any]] = {
    "pretrain": {"recipe": "classic"},
    "tune": {"balance_weight": 0.0},
}


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json with what its release did not record."""
    settings = {"muon_momentum": 0.95} | UNRECORDED.get(record["job"], {}) | record["settings"]
    return {"planned": []} | record | {"settings": settings}  # it keeps its schedule, however long it gets
