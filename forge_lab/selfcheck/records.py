"""Remembering each check's outcome on the disk, by card, versions and shape."""

import functools
import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from forge_lab.errors import ForgeError
from forge_lab.hardware.gpus import describe_gpu
from forge_lab.hardware.report import installed_versions
from forge_lab.hardware.system import System
from forge_lab.kernels import switch
from forge_lab.paths import cache_folder
from forge_lab.storage import read_json, write_json

logger = logging.getLogger(__name__)
_FIELDS = {"work": str, "off": list, "detail": str}
_LIBRARY_VARIABLES = (
    "HSA_",
    "TORCH_ROCM_",
    "TORCH_BLAS_",
    "PYTORCH_TUNABLEOP_",
)  # these select other kernels


def path_for(model: nn.Module, *facts: object) -> Path:
    """Return the file for a check of this model. The weights' values count only if `facts` has them."""
    classes = sorted({f"{kind.__module__}.{kind.__qualname__}" for kind in map(type, model.modules())})
    weights = [(name, tuple(w.shape), w.dtype, w.requires_grad) for name, w in model.named_parameters()]
    config = next((module.config for module in model.modules() if hasattr(module, "config")), None)
    # Neither the config's text nor a weight's shape shows these.
    attention = [getattr(config, f"_{part}_implementation", None) for part in ("attn", "experts")]
    heads = [
        x for module in model.modules() for key, x in vars(module).items() if "head" in key and type(x) is int
    ]
    device = next(model.parameters()).device
    card = describe_gpu(device.index, System()) if device.type == "cuda" else None
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_LIBRARY_VARIABLES))
    key = repr(
        (card, _software(), variables, switch.chosen, classes, weights, config, attention, heads, facts)
    )
    return cache_folder() / "checks" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def fingerprint(model: nn.Module) -> list[float]:
    """Return the norms of this rank's weights, which tell one set of values from another."""
    weights = [getattr(w, "to_local", w.detach)() for w in model.parameters() if w.is_floating_point()]
    return torch.stack([weight.detach().norm().float() for weight in weights]).tolist()


def read(path: Path) -> dict[str, Any] | None:
    """Return a stored outcome, or None if it is missing or damaged."""
    with suppress(ForgeError, OSError):
        record = read_json(path)
        if all(isinstance(record.get(name), kind) for name, kind in _FIELDS.items()):
            return record
    return None


def write(path: Path, record: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, record)
    except OSError as error:
        logger.debug("The check's outcome could not be stored (%s).", error)


@functools.cache
def _software() -> tuple[dict[str, str], str]:
    """Return the libraries' versions, and a hash of this package's source, which changes between releases too."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return installed_versions(), hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
