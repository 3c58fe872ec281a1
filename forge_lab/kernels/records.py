"""Keep what was found out about this card for later processes: the kernels' times, and the checks against fp32.

A record is only a cache. One that is missing or damaged, or cannot be written, is found out again.
"""

import functools
import hashlib
import logging
import os
from pathlib import Path
from typing import Any

import torch

from forge_lab.errors import ForgeError
from forge_lab.paths import cache_folder
from forge_lab.storage import read_json, write_json

logger = logging.getLogger(__name__)
# Variables with these prefixes make the GPU's libraries choose other kernels.
_LIBRARY_VARIABLES = ("HSA_", "TORCH_ROCM_", "TORCH_BLAS_", "PYTORCH_TUNABLEOP_")


def path_for(folder: str, device: torch.device, *facts: object) -> Path:
    """Return the file of a record that holds for this card, this software, and the `repr` of `facts`."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_LIBRARY_VARIABLES))
    key = repr((_card(device), _software(), variables, facts))
    return cache_folder() / folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def read(path: Path) -> dict[str, Any]:
    """Return a record, which is empty if the file is missing or unreadable."""
    try:
        return read_json(path)
    except (ForgeError, OSError):
        return {}


def write(path: Path, record: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, record)
    except OSError as error:
        logger.debug("%s could not be written (%s).", path, error)


def _card(device: torch.device) -> object:
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else (card.major, card.minor)
    return card.name, architecture, card.multi_processor_count, card.total_memory


@functools.cache
def _software() -> object:
    """Return the versions of torch and its runtime, and a hash of our source, which changes between releases too."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return str(torch.__version__), torch.version.hip or torch.version.cuda, digest
