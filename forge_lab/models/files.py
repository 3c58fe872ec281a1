"""A model's files, in a folder or on the Hub: finding them, fetching them, and recognising them again."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from forge_lab.checksums import refuse_damaged
from forge_lab.data.shards import file_sha256
from forge_lab.errors import ForgeError, first_line
from forge_lab.models.config import CONFIG_FILE, needs_builder, stored_config
from forge_lab.paths import looks_like_hub_name, refuse_pointer, user_path
from forge_lab.storage import read_json

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
# In order of preference: many repositories hold the same weights in both formats.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_NOT_IN_FINGERPRINT = ("transformers_version", "_name_or_path", "use_cache")


class UnreachableError(ForgeError):
    """A model is not on this machine, and cannot be fetched from the Hub."""


@dataclass(frozen=True)
class ModelFiles:
    """A model or an adapter on disk. `name` is its absolute path, or its name on the Hub at the commit `revision`."""

    name: str
    folder: Path
    revision: str | None = None

    @classmethod
    def open(cls, source: str | Path, revision: str | None = None) -> ModelFiles:
        """Open a folder, or fetch the small files of a name on the Hub. Weights are fetched when first needed."""
        name, path = str(source), user_path(source)
        if path.is_dir():
            refuse_damaged(path)
            return cls(str(path.resolve()), path.resolve())
        if path.exists() or not is_hub_name(name):
            raise ForgeError(f"{source} is not a folder. Give a model's folder or name, or a run directory.")
        try:
            folder = _download(name, revision, _SMALL_FILES)
        except UnreachableError:
            if not (cached := _cached_config(name, revision)):
                raise
            folder = cached.parent  # transformers fetches fewer of the small files than we ask for
        return cls(name, folder, folder.name)

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def needs_builder(self) -> bool:
        """Whether this is a user's own model, which only `load_built` loads."""
        return not self.is_adapter and needs_builder(self.stored_config())

    def stored_config(self) -> dict[str, Any]:
        """Return config.json as it is stored."""
        return stored_config(self.folder / CONFIG_FILE)

    def fetch_code(self) -> None:
        """Fetch the Python files of a model on the Hub, for a user who trusts them."""
        if self.revision:
            with suppress(UnreachableError):  # they may be cached; if not, transformers reports it
                _download(self.name, self.revision, ["*.py"])

    def fetch_weights(self) -> list[Path]:
        """Return the weight files, after fetching them if the model is on the Hub."""
        patterns = _ADAPTER_WEIGHTS if self.is_adapter else _WEIGHTS
        for pattern in patterns:
            if self.revision:
                _download(self.name, self.revision, [pattern])
            if found := sorted(self.folder.glob(pattern)):
                refuse_damaged(self.folder)
                return found
        if (index := self.folder / "model.safetensors.index.json").is_file():  # shards may have any name
            names = sorted({Path(name).name for name in read_json(index).get("weight_map", {}).values()})
            if self.revision:
                _download(self.name, self.revision, names)
            if names and all((self.folder / name).is_file() for name in names):
                return [self.folder / name for name in names]
        raise ForgeError(
            f"{self.name} has no {patterns[0].replace('*', '')}. Give the folder that holds the weights."
        )

    @cached_property
    def size(self) -> int:
        """Bytes in the weight files."""
        return sum(path.stat().st_size for path in self.fetch_weights())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config and of three rows of every tensor. Any training changes it, and it is quick at 7B."""
        stored = {} if self.is_adapter else self.stored_config()
        config = {key: value for key, value in stored.items() if key not in _NOT_IN_FINGERPRINT}
        digests = {CONFIG_FILE: json.dumps(config, sort_keys=True)}
        for path in self.fetch_weights():
            try:
                with path.open("rb") as file:
                    refuse_pointer(path, file.read(64))
                digests |= (
                    _sampled_hashes(path) if path.suffix == ".safetensors" else {path.name: file_sha256(path)}
                )
            except (SafetensorError, OSError) as error:
                raise ForgeError(f"Cannot read {path} ({error}). Restore it, or fetch it again.") from None
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def is_hub_name(source: str) -> bool:
    """Return whether `source` could name a model on the Hub: `owner/name`, or a bare name such as `gpt2`."""
    return looks_like_hub_name(source) or re.fullmatch(r"\w[\w.-]*", source) is not None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):  # shown on a terminal or in a notebook, and not for files that are cached
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": None, "leave": False, "delay": 1})

        def refresh(self, *arguments: Any, **options: Any) -> None:
            if self.total:
                super().refresh(*arguments, **options)

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
    except Exception as error:  # the Hub's client raises many kinds
        raise UnreachableError(
            f"{name} is not a folder, and fetching it from the Hub failed ({first_line(error)}). "
            "Check the name and the network, and for a gated model run `hf auth login`."
        ) from None


def _cached_config(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # it is not a valid name
        if isinstance(path := try_to_load_from_cache(name, CONFIG_FILE, revision=revision), str):
            return Path(path)
    return None


def _sampled_hashes(path: Path) -> dict[str, str]:
    """Hash the first, middle and last row of each tensor in a safetensors file."""
    digests = {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            stored = file.get_slice(name)
            shape = stored.get_shape()
            whole = len(shape) < 2 or not shape[0]
            rows = [file.get_tensor(name)] if whole else [stored[i] for i in (0, shape[0] // 2, shape[0] - 1)]
            data = torch.cat([row.flatten() for row in rows]).view(torch.uint8).numpy().tobytes()
            digests[name] = f"{shape} {hashlib.sha256(data).hexdigest()}"
    return digests
