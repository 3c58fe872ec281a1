"""A saved LoRA adapter: finding its base, loading it onto that, and merging the two."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab.errors import ForgeError, first_line
from forge_lab.models.causal import load_network, quietly
from forge_lab.models.files import ADAPTER_CONFIG, ModelFiles
from forge_lab.models.weights import stored_tensors
from forge_lab.storage import read_json, read_versioned, write_json

FORMAT = "forge_lab.adapter"
FORMAT_VERSION = 1
ADAPTER_STEM = "adapter_model"
BASE_FILE = "adapter_base.json"  # ours, beside PEFT's two files
# With added tokens, PEFT stores an embedding or head that it wraps under the inner name too, and never reads that.
_STORED_TWICE = re.compile(r"\.(modules_to_save|token_adapter)\.")


@dataclass(frozen=True)
class Adapter:
    """A saved adapter and the record of its base model. Only adapters that we saved have a `fingerprint`."""

    folder: Path
    base_name: str
    revision: str | None
    fingerprint: str | None = None
    relative_path: str | None = None
    use_4bit: bool = False

    @classmethod
    def open(cls, folder: Path) -> Adapter:
        """Read the adapter's config in `folder`. Raise unless it is a LoRA with a named base."""
        config = read_json(folder / ADAPTER_CONFIG)
        name = config.get("base_model_name_or_path")
        if config.get("peft_type") != "LORA" or not isinstance(name, str):
            raise ForgeError(
                f"{folder / ADAPTER_CONFIG} is not that of a LoRA with a named base. Restore it."
            )
        if config.get("megatron_config"):  # PEFT would import the module that the file names
            raise ForgeError(f"{folder} is an adapter for Megatron. Give one for a transformers model.")
        keys = ("fingerprint", "relative_path", "use_4bit")
        path = folder / BASE_FILE
        ours = read_versioned(path, FORMAT, FORMAT_VERSION, keys) if path.exists() else {}
        return cls(folder, name, config.get("revision"), **{key: ours[key] for key in keys if key in ours})

    def find_base(self, *elsewhere: str | Path) -> ModelFiles:
        """Look for the base relative to the adapter, then under its recorded name, then in `elsewhere`."""
        beside = [self.folder / self.relative_path] if self.relative_path else []
        problems = []
        for source in (*beside, self.base_name, *elsewhere):
            try:
                return self.checked(
                    ModelFiles.open(source, self.revision if source == self.base_name else None)
                )
            except ForgeError as error:
                problems.append(error)
        raise ForgeError(
            f"The adapter in {self.folder} needs its base. {problems[len(beside)]}\nIf the base has moved, "
            f"resume with model set to the new place, or change base_model_name_or_path in {ADAPTER_CONFIG}."
        )

    def checked(self, base: ModelFiles) -> ModelFiles:
        """Return `base`, or raise if it is not the model that the adapter was tuned on."""
        if self.fingerprint not in (None, base.fingerprint):
            raise ForgeError(
                f"{base.name} has other weights or another config than the adapter was tuned on. "
                "Restore that model, or tune again in a new run_dir."
            )
        return base

    def read_weights(self) -> dict[str, Tensor]:
        """Load the adapter's tensors on the CPU."""
        return dict(stored_tensors(self.folder, stem=ADAPTER_STEM))

    def load(
        self,
        base: ModelFiles,
        device: torch.device,
        dtype: torch.dtype,
        *,
        use_4bit: bool,
        trust_remote_code: bool,
    ) -> Any:
        """Return PEFT's model of `base` with this adapter, for inference. The arguments are those of `load_network`."""
        stored = self.read_weights()
        if not all(tensor.isfinite().all() for tensor in stored.values()):
            raise ForgeError(f"The adapter in {self.folder} is not finite. Use an earlier checkpoint.")
        network = load_network(base, device, dtype, use_4bit=use_4bit, trust_remote_code=trust_remote_code)
        with quietly(), torch.random.fork_rng(devices=[]):
            from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

            try:
                config = LoraConfig.from_pretrained(str(self.folder))
                _resize_vocabulary(network, config, stored)
                network = get_peft_model(network, config)
                report = set_peft_model_state_dict(network, stored)
                # PEFT's own loader would only warn, and go on with an adapter that does nothing.
                extra = [key for key in report.unexpected_keys if not _STORED_TWICE.search(key)]
                if wrong := [*extra, *(key for key in report.missing_keys if ".lora_" in key)]:
                    raise ValueError(f"{wrong[0]} is missing or left over")
            except (ValueError, TypeError, RuntimeError, KeyError, IndexError) as error:
                raise ForgeError(
                    f"The adapter in {self.folder} does not fit {base.name} ({first_line(error)}). "
                    "Restore its files."
                ) from None
        return network.eval()


def record_base(folder: Path, base: ModelFiles, use_4bit: bool) -> None:
    """Write what `Adapter.find_base` needs beside the adapter in `folder`."""
    relative_path = None if base.revision else os.path.relpath(base.folder, folder.resolve())
    known = {"fingerprint": base.fingerprint, "relative_path": relative_path, "use_4bit": use_4bit}
    write_json(folder / BASE_FILE, {"format": FORMAT, "format_version": FORMAT_VERSION} | known)


def can_merge(network: Any) -> bool:
    """Return whether a PEFT model's adapter is a change of its base's weights, and nothing else."""
    config = network.active_peft_config
    adapted = (layer.get_base_layer() for layer in network.modules() if hasattr(layer, "lora_B"))
    adds_bias = config.lora_bias and any(getattr(layer, "bias", None) is None for layer in adapted)
    return not (adds_bias or config.layer_replication or getattr(config, "alora_invocation_tokens", None))


def merge_adapter(network: Any) -> Any:
    """Add the adapter of a PEFT model into its weights, in place, and return the transformers model.

    An adapter on a tied head or embedding changes only that one of the two, so they are untied first.
    Trained rows (`trainable_token_indices`) change both alike, and they stay tied.
    """
    if not can_merge(network):
        raise ForgeError(
            "This adapter adds layers or biases to its base, or acts only after certain tokens, so it cannot be "
            "merged. Use it as it is."
        )
    inner = network.get_base_model()
    layers = _vocabulary_layers(inner)
    shares_rows = getattr(getattr(layers[1], "token_adapter", None), "tied_adapter", None) is not None
    if not shares_rows and any(type(layer).__module__.startswith("peft.") for layer in layers):
        for module in inner.get_output_embeddings().modules():
            if isinstance(weight := module._parameters.get("weight"), nn.Parameter):
                module.weight = nn.Parameter(weight.clone(), requires_grad=False)
        inner.config.tie_word_embeddings = inner.config.get_text_config().tie_word_embeddings = False
    with quietly():
        return network.merge_and_unload()


def _vocabulary_layers(network: Any) -> tuple[Any, Any]:
    return network.get_input_embeddings(), network.get_output_embeddings()


def _resize_vocabulary(network: Any, config: Any, stored: dict[str, Tensor]) -> None:
    """Give the base as many rows as the embedding and head that an adapter with added tokens brings."""
    names = {module: name for name, module in network.named_modules()}
    embedding, head = _vocabulary_layers(network)
    sizes = [
        len(stored[key])
        for layer in (embedding, head)
        for suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
        if (key := f"base_model.model.{names.get(layer)}.{suffix}") in stored
    ]
    size = sizes[0] if sizes else len(embedding.weight)
    trained = config.trainable_token_indices or []  # a list, or one for each layer
    for indices in trained.values() if isinstance(trained, dict) else [trained]:
        size = max([size, *(index + 1 for index in indices)])
    if size != len(embedding.weight):
        # New rows that the adapter does not bring become the mean of the others, as in PEFT.
        network.resize_token_embeddings(size, mean_resizing=len(sizes) < 2)
