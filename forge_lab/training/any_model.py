"""Calling, checking, describing and loading the model that is trained.

Any `nn.Module` from ids to logits will do, and so will any transformers causal model. Where a model has one of
`LanguageModel`'s methods, that method is used.
"""

import json
import logging
import sys
from collections.abc import Iterator
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor, nn

from forge_lab.data.examples import Example
from forge_lab.errors import ForgeError
from forge_lab.kernels.transformers_calls import without_hub_kernels
from forge_lab.models.logits import logits_of

logger = logging.getLogger(__name__)
_PROBE_TOKENS = 8
# Saving or loading a transformers model changes these config keys, and they do not change what it computes.
_IGNORED_KEYS = (
    "transformers_version",
    "_name_or_path",
    "architectures",
    "dtype",
    "torch_dtype",
    "use_cache",
)


class LanguageModel(Protocol):
    """The methods that the loop uses where a model has them. Only the call is required."""

    def __call__(self, input_ids: Tensor) -> Tensor: ...
    def save_pretrained(self, folder: Path) -> None: ...
    def load_weights(self, folder: Path) -> None: ...
    def set_grad_checkpoint(self, enabled: bool) -> None: ...
    def flops_per_token(self, context: int) -> int: ...
    def activations_per_token(self) -> int: ...


def saves_itself(model: nn.Module) -> bool:
    """Return whether the model has its own checkpoint format, as forge_lab's models do."""
    return hasattr(model, "save_pretrained") and hasattr(model, "load_weights")


def is_transformers_model(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")  # training itself never imports transformers
    return module is not None and isinstance(model, module.PreTrainedModel)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost `ModuleList`s: the units that are compiled, and that FSDP gathers."""
    for child in module.children():
        is_container = isinstance(child, (nn.ModuleList, nn.ModuleDict))
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from layers_of(child)


def check_model(model: nn.Module, example: Example, vocab_size: int) -> None:
    """Raise a ForgeError now for what would otherwise fail at a later step, or at the first save.

    Args:
        model: Its trained 16-bit weights are converted to fp32. One with its own checkpoint format is left
            alone.
        example: A training example, for its length.
        vocab_size: The number of token ids in the data.
    """
    name = type(model).__name__
    if saves_itself(model):
        return
    if non_tensors := [key for key, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        raise ForgeError(
            f"{name}'s state_dict holds {non_tensors[0]}, which is not a tensor and cannot be saved. Make it a buffer."
        )
    longest = _config_of(model).get("max_position_embeddings") or _config_of(model).get("n_positions")
    if longest and len(example.input_ids) > longest:
        raise ForgeError(f"{name} has a context of {longest:,} tokens. Set context to that, or less.")
    halves = (torch.float16, torch.bfloat16)
    if half_weights := [
        weight for weight in model.parameters() if weight.requires_grad and weight.dtype in halves
    ]:
        logger.warning("%s's weights are converted to fp32: in 16 bits, small updates would be lost.", name)
        for weight in half_weights:
            weight.data = weight.data.float()
    if not any(weight.is_meta for weight in model.parameters()):
        _check_logits(model, example, vocab_size)


@torch.no_grad()
def _check_logits(model: nn.Module, example: Example, vocab_size: int) -> None:
    """Check the logits' shape and causality, on two rows that differ only in their second half."""
    name, weights = type(model).__name__, list(model.parameters())
    ids = torch.zeros(2, len(example.input_ids), dtype=torch.long, device=weights[0].device)
    if is_transformers_model(model):  # it may be large, and takes any length
        ids = ids[:, : 2 * _PROBE_TOKENS].clone()
    shared = ids.shape[1] // 2
    ids[1, shared:] = 1
    with torch.autocast(ids.device.type, torch.bfloat16, len({weight.dtype for weight in weights}) > 1):
        logits = logits_of(model.eval(), ids).float()
    if logits.shape[2] < vocab_size:
        raise ForgeError(
            f"{name} gives {logits.shape[2]:,} logits a token, and the data has {vocab_size:,} token ids. "
            "Enlarge its vocabulary, or convert the text with its tokenizer."
        )
    first, second = logits[:, :shared]
    # Only diffusion examples have weights, and a diffusion model is meant to look ahead.
    if example.weights is None and (first - second).norm() > 0.02 * first.norm():
        logger.warning(
            "%s's logits depend on later tokens, so it can read its targets. Is a causal mask missing?", name
        )


def describe_model(model: nn.Module) -> dict[str, Any]:
    """Return the model's class, parameter count and config, for run.json."""
    described = {
        "class": type(model).__name__,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "config": _config_of(model),
    }
    return as_json(described)


def as_json(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` after a round trip through JSON. What JSON cannot hold becomes its type's name."""
    return json.loads(json.dumps(content, default=lambda value: type(value).__name__), parse_constant=str)


def _config_of(model: Any) -> dict[str, Any]:
    config = getattr(getattr(model, "network", model), "config", None)
    if config is not None and hasattr(config, "to_diff_dict"):
        return {key: value for key, value in config.to_dict().items() if key not in _IGNORED_KEYS}
    return asdict(config) if is_dataclass(config) and not isinstance(config, type) else {}


def set_grad_checkpoint(model: Any, enabled: bool) -> None:
    """Have the model recompute its activations in the backward pass, or refuse if it cannot."""
    if hasattr(model, "set_grad_checkpoint"):
        model.set_grad_checkpoint(enabled)
    elif enabled and getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif enabled:
        raise ForgeError(
            f"{type(model).__name__} cannot recompute its activations. Leave grad_checkpoint off, "
            "or give it a method set_grad_checkpoint(enabled)."
        )


def unique_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the live parameters and persistent buffers by name. A tied weight appears under its first name only."""
    names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), (name, tensor))
    return dict(names.values())


def stored_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the names and tensors of STEM.safetensors, or of its numbered parts, one at a time."""
    for path in sorted(folder.glob(f"{stem}-*-of-*.safetensors")) or [folder / f"{stem}.safetensors"]:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                yield name, file.get_tensor(name)


def load_model(model: Any, folder: Path) -> None:
    """Copy a checkpoint's weights into the model. Raises a ForgeError if they are of another shape."""
    if saves_itself(model):
        model.load_weights(folder)
        return
    state = unique_state(model)
    if is_transformers_model(model) and {name for name, _ in stored_tensors(folder, "model")} != state.keys():
        # transformers renames and splits some weights as it saves them, and only its loader undoes that.
        with without_hub_kernels():
            loaded, report = type(model).from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
        if report["missing_keys"] or report["unexpected_keys"]:
            raise ForgeError(f"{folder} holds other layers than this model. Use those, or a new run_dir.")
        copy_tensors(state, unique_state(loaded), folder)
    else:
        copy_tensors(state, dict(stored_tensors(folder, "model")), folder)


@torch.no_grad()
def copy_tensors(state: dict[str, Tensor], stored: dict[str, Tensor], folder: Path) -> None:
    """Copy `stored`, which was read from `folder`, into `state`. Names and shapes must agree."""
    for name in sorted(state.keys() | stored.keys()):
        was, now = (list(each[name].shape) if name in each else "absent" for each in (stored, state))
        if was != now:
            raise ForgeError(
                f"{folder} holds another model:\n  {name}: was {was}, now {now}\nUse that one, or a new run_dir."
            )
    for name, tensor in state.items():
        tensor.copy_(stored[name])
