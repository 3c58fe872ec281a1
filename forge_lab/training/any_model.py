from pathlib import Path
from typing import Any

from forge_lab.models import as_model
from forge_lab.models.interface import config_of
from forge_lab.training.method import _as_json as as_json


def load_model(model: Any, folder: Path) -> None:
    as_model(model).load_weights(folder)


def describe_model(model: Any) -> dict[str, Any]:
    return as_json(config_of(model))
