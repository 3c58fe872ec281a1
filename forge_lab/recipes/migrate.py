"""Run the migrator, with the model that the settings name."""

from pathlib import Path

from forge_lab import migration
from forge_lab.errors import ForgeError
from forge_lab.migration.endpoint import Endpoint
from forge_lab.migration.project import check_output
from forge_lab.migration.repair import Propose
from forge_lab.settings import MigrateSettings


def migrate(source: str | Path, out: str | Path, settings: MigrateSettings | None = None) -> migration.Report:
    """Port a CUDA project as `forge-lab migrate` does, and return the report.

    Args:
        source: The file or folder to port.
        out: A new or empty folder for the port.
        settings: The command's options, including the adapter or endpoint to ask for patches.
    """
    settings = settings or MigrateSettings()
    check_output(Path(out))  # fail before the slow load of a model
    return migration.migrate(source, out, propose=proposer(settings), settings=settings)


def proposer(settings: MigrateSettings) -> Propose | None:
    """Return the model of `settings.endpoint` or `settings.adapter` as a `Propose` function, or None."""
    if settings.endpoint and settings.endpoint_model:
        return Endpoint(settings.endpoint, settings.endpoint_model, settings.endpoint_seconds)
    if settings.adapter is None:
        return None
    if not settings.adapter.is_dir():
        raise ForgeError(f"{settings.adapter} is not a folder. Give the run directory of `forge-lab tune`.")
    from forge_lab.recipes.tune import answerer

    return answerer(settings.adapter, settings.device)
