"""Giving a stored run the data that it began with, although new runs would split or filter that data differently."""

from collections.abc import Callable
from contextlib import suppress

from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError
from forge_lab.settings import TrainSettings
from forge_lab.training.resume import record_if_used, run_of


def recorded_fingerprint(settings: TrainSettings) -> str | None:
    """Return the data fingerprint of the run in `run_dir`, if there is one that has trained."""
    record = record_if_used(run_of(settings)) if settings.run_dir else None
    return record["data"]["fingerprint"] if record else None


def as_the_run_began(settings: TrainSettings, load: Callable[[bool], TrainingData]) -> TrainingData:
    """Return `load(legacy=False)`, unless only the way of earlier releases gives the stored run's fingerprint."""
    if fingerprint := recorded_fingerprint(settings):
        for legacy in (False, True):
            with suppress(ForgeError):
                if (data := load(legacy)).fingerprint == fingerprint:
                    return data
    return load(False)
