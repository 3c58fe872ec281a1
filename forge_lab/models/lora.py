"""Training a LoRA adapter from PEFT on a transformers model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from forge_lab.errors import ForgeError, first_line, suggestion
from forge_lab.models.adapter import ADAPTER_STEM, Adapter, record_base
from forge_lab.models.causal import CausalModel, load_network, quietly
from forge_lab.models.files import ADAPTER_CONFIG, ModelFiles
from forge_lab.models.weights import save_tensors
from forge_lab.settings import TuneSettings
from forge_lab.storage import read_json

# The keys of PEFT's config that say which weights train.
_PLACEMENT = (
    "target_modules",
    "target_parameters",
    "rank_pattern",
    "alpha_pattern",
    "trainable_token_indices",
)


class LoraModel(CausalModel):
    """A frozen base with a new adapter in fp32. Its checkpoints hold the adapter alone.

    Args:
        base: The base model's files.
        settings: The adapter's rank, targets and seed, and `use_4bit`.
        device: Where the base is loaded.
        dtype: Of the base's weights.
        network: A transformers model that is loaded already, to use in place of loading `base`.
        tokens: Ids whose rows of the embedding and the head train too.
        like: A saved adapter. The new one goes on the same weights, whatever `lora_targets` and `tokens` choose.
    """

    def __init__(
        self,
        base: ModelFiles,
        settings: TuneSettings,
        device: torch.device,
        dtype: torch.dtype,
        network: Any = None,
        *,
        tokens: Sequence[int] = (),
        like: Path | None = None,
    ) -> None:
        if network is None:
            network = load_network(
                base, device, dtype, use_4bit=settings.use_4bit, trust_remote_code=settings.trust_remote_code
            )
        if like:
            stored = read_json(like / ADAPTER_CONFIG)
            placement = {key: stored[key] for key in _PLACEMENT if key in stored}
        else:
            placement = _layers_to_adapt(network, settings) | _rows_to_train(network, tokens)
        with quietly(), torch.random.fork_rng(devices=[]):
            from peft import LoraConfig, get_peft_model

            from forge_lab.models.lora_layer import fuse_adapters

            config = LoraConfig(
                task_type="CAUSAL_LM",
                r=settings.lora_rank,
                lora_alpha=settings.lora_alpha,
                lora_dropout=settings.lora_dropout,
                **placement,
            )
            torch.default_generator.manual_seed(settings.seed)  # PEFT draws on the CPU
            try:
                super().__init__(get_peft_model(network, config))
            except ValueError as error:
                raise ForgeError(
                    f"PEFT refuses these layers ({first_line(error)}). Change lora_targets."
                ) from None
        self.base, self.use_4bit = base, settings.use_4bit
        fuse_adapters(self.network)

    @property
    def is_plain_module(self) -> bool:
        return False

    def adapter_weights(self) -> dict[str, nn.Parameter]:
        """Return the trained weights, under the names that PEFT stores them by."""
        return {
            name.replace(".default.", ".").removesuffix(".default"): weight
            for name, weight in self.network.named_parameters()
            if weight.requires_grad
        }

    def save_pretrained(self, folder: str | Path) -> None:  # type: ignore[override]
        """Write what `peft.PeftModel.from_pretrained` loads."""
        folder, base = Path(folder), self.base
        config = self.network.peft_config["default"]
        with quietly():
            config = replace(
                config, base_model_name_or_path=base.name, revision=base.revision, inference_mode=True
            )
        config.save_pretrained(str(folder))
        save_tensors(self.adapter_weights(), folder, ADAPTER_STEM)
        record_base(folder, base, self.use_4bit)

    @torch.no_grad()
    def load_weights(self, folder: str | Path) -> None:
        """Copy in the adapter of a checkpoint. Raise unless it has this model's base and shapes."""
        adapter = Adapter.open(Path(folder))
        adapter.checked(self.base)
        weights, stored = self.adapter_weights(), adapter.read_weights()
        if {name: w.shape for name, w in weights.items()} != {name: t.shape for name, t in stored.items()}:
            raise ForgeError(
                f"{folder} holds an adapter of other shapes. Use its settings, or a new run_dir."
            )
        for name, weight in weights.items():
            weight.copy_(stored[name])


def _layers_to_adapt(network: Any, settings: TuneSettings) -> dict[str, Any]:
    """Return PEFT's `target_modules`, and for `all` the experts, which transformers stacks in one tensor a layer."""
    stacks = {
        name[found.start() + 1 :]
        for name, weight in network.named_parameters()
        if weight.ndim == 3 and (found := re.search(r"\.experts\.[^.]+$", name))
    }
    if settings.lora_targets != "all":
        stacks = set()
    if stacks and settings.lora_dropout:
        raise ForgeError(
            "PEFT has no dropout for the adapters of experts. Leave lora_dropout out, or set lora_targets to attention."
        )
    return {
        "target_modules": find_targets(network, settings.lora_targets),
        "target_parameters": sorted(stacks) or None,
    }


def _rows_to_train(network: Any, tokens: Sequence[int]) -> dict[str, Any]:
    """Return PEFT's `trainable_token_indices`. A head that is tied to the embedding follows it."""
    if not tokens:
        return {}
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    names = [name for name, module in network.named_modules() if module in tables]
    return {"trainable_token_indices": {name: list(tokens) for name in names}}


def find_targets(network: Any, choice: str) -> list[str]:
    """Return PEFT's `target_modules` for `attention`, `all`, or names with commas between them.

    Attention's projections are the linear layers inside an attention module, whatever they are called and
    whether or not q, k and v are fused into one.
    """
    modules, head = dict(network.named_modules()), network.get_output_embeddings()
    linear = [
        name
        for name, module in modules.items()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D") and module is not head
    ]
    if choice == "all":
        chosen = [name for name in linear if _suits_an_adapter(name, modules)]
    elif choice == "attention":
        inside = tuple(f"{name}." for name, module in modules.items() if "Attention" in type(module).__name__)
        chosen = [name for name in linear if name.startswith(inside)]
    else:
        chosen = []
        for ending in filter(None, map(str.strip, choice.split(","))):
            if not (found := _ending_in(ending, linear)):
                known = {"attention", "all", *(name.rpartition(".")[2] for name in linear)}
                raise ForgeError(
                    f"The model's blocks have no linear layer {ending}. {suggestion(ending, known)}"
                )
            chosen += found
    if not chosen:
        names = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        raise ForgeError(f"lora_targets {choice!r} finds no layer in this model. Set it to some of: {names}.")
    # PEFT would match a bare gate_proj to the stacked experts too.
    leaves = {name.rpartition(".")[2] for name in chosen}
    experts = {f"{name}.{leaf}" for name in modules if name.endswith(".experts") for leaf in leaves}
    others = list({*modules, *experts} - set(chosen))
    return sorted({_shortest_ending(name, others) for name in chosen})


def _suits_an_adapter(name: str, modules: dict[str, nn.Module]) -> bool:
    """Return False for a router, whose choice of experts stays, and for a layer whose weight Mamba reads directly."""
    parent, _, leaf = name.rpartition(".")
    if hasattr(modules[parent], "A_log") and hasattr(modules[parent], "D"):
        return leaf.startswith("in_proj")
    return not (leaf == "gate" or "router" in f"{name} {type(modules[name]).__name__}".lower())


def _shortest_ending(name: str, others: list[str]) -> str:
    """Return the shortest suffix of `name` that none of `others` has. GPT-2 has a c_proj in attention and MLP."""
    parts = name.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next((ending for ending in endings if not _ending_in(ending, others)), name)


def _ending_in(ending: str, names: list[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{ending}")]
