"""The migrator, with a model behind its rules if one is named."""

from pathlib import Path

from forge_lab import migration
from forge_lab.errors import ForgeError
from forge_lab.migration.endpoint import Endpoint
from forge_lab.migration.project import check_output
from forge_lab.migration.repair import Propose
from forge_lab.settings import MigrateSettings


def migrate(source: str | Path, out: str | Path, settings: MigrateSettings | None = None) -> migration.Report:
    """Port the file or folder `source` into the new folder `out`."""
    settings = settings or MigrateSettings()
    check_output(Path(out))  # before the wait for a model
    return migration.migrate(source, out, settings.arch, proposer(settings), settings)


def proposer(settings: MigrateSettings) -> Propose | None:
    """The model of `settings.endpoint` or `settings.adapter`, as the migrator takes it, or None."""
    if settings.endpoint and settings.endpoint_model:
        return Endpoint(settings.endpoint, settings.endpoint_model, settings.endpoint_seconds)
    if settings.adapter is None:
        return None
    if not settings.adapter.is_dir():
        raise ForgeError(f"{settings.adapter} is not a folder. Give the run directory of `forge-lab tune`.")
    from forge_lab.recipes.tune import answerer

    return answerer(settings.adapter, settings.device)
