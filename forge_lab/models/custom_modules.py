"""The record of which modules a user has changed in a model, so that a checkpoint never passes for that of another.

config.json lists the modules that differ from the standard ones, and every load compares that list. It is text that
is only compared, and never imported or run.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from forge_lab.errors import ForgeError

Description = dict[str, str]
KEY = "custom_modules"  # in config.json
BUILT_FROM = "_built_from"  # a module's attribute and a key of config.json: see `apply_builder`
STANDARD = frozenset({"forge_lab", "forge_lessons", "torch"})
# The options of torch's layers that change what they compute. Their `extra_repr` differs between its versions.
_TORCH_OPTIONS = ("eps", "p", "approximate", "negative_slope", "alpha", "beta", "dim", "max_norm")
SHOWN = 5  # differences that an error lists
_HOW_TO_LOAD = (
    "In Python, add build=... to this call, with the function that built the model, if one did. Or build the same "
    "model, and call model.load_weights(folder). To train a different model, use a new run_dir. Modules of your "
    "own cannot be exported."
)


def find_custom_modules(model: nn.Module, standard: nn.Module) -> Description:
    """Describe, by name, each module of `model` that differs from `standard`. The model's own name is ""."""
    found, expected = describe_modules(model), describe_modules(standard)
    patched = {name for name, module in model.named_modules() if _custom_forward(module)}
    changed = {name: text for name, text in found.items() if name in patched or text != expected.get(name)}
    removed = [name for name in expected if name not in found and name.rpartition(".")[0] not in changed]
    return changed | dict.fromkeys(removed, "nothing")


def find_hooks(model: nn.Module) -> Description:
    """Describe, by name, each module that has a forward hook of the user's."""
    return {
        f"the forward hook of {name or 'the model'}": "your own"
        for name, module in model.named_modules()
        if not all(is_standard(getattr(hook, "func", hook)) for hook in hooks_of(module))
    }


@torch.no_grad()
def hooks_only_watch(model: nn.Module, ids: Tensor) -> bool:
    """Return whether the logits for `ids` are the same without the hooks. One may change them and return nothing."""
    modules = list(model.modules())
    with ExitStack() as restore:
        for module in modules:
            restore.enter_context(patch.object(module, "training", False))
        hooked = model(ids)
        for module in modules:
            restore.enter_context(patch.multiple(module, _forward_hooks={}, _forward_pre_hooks={}))
        return torch.equal(hooked, model(ids))


def check_same_modules(recorded: Any, found: Mapping[str, str] | list[str], folder: object) -> None:
    """Refuse to load a checkpoint whose `recorded` modules are not those `found` in the model.

    Each is a result of `find_custom_modules` or, for a transformers model, of `own_changes`.
    """
    if not isinstance(recorded, dict | list):
        raise ForgeError(f"{KEY} in the config of {folder} is damaged. Restore it from a copy.")
    was, now = (
        dict.fromkeys(map(str, each), "your own") if isinstance(each, list) else each
        for each in (recorded, found)
    )
    lines = [
        f"\n  {name or 'the model itself'}: saved as {was.get(name, 'standard')}, here {now.get(name, 'standard')}"
        for name in {**was, **now}
        if was.get(name) != now.get(name)
    ]
    if lines:
        more = f"\n  and {len(lines) - SHOWN} more" if lines[SHOWN:] else ""
        raise ForgeError(
            f"{folder} holds a model with other modules than the one it is loaded into:"
            f"{''.join(lines[:SHOWN])}{more}\n{_HOW_TO_LOAD}"
        )


def missing_builder(folder: object, recorded: object = None) -> ForgeError:
    """Return the error for loading a user's own model without its code. It names the first `recorded` module."""
    first = next(iter(recorded.items()), None) if isinstance(recorded, dict) else None
    example = f" ({first[0] or 'the model itself'}: saved as {first[1]})" if first else ""
    return ForgeError(f"{folder} was trained with modules of your own{example}. {_HOW_TO_LOAD}")


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers of the module itself, without those of its children."""
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **{name: buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set},
    }


def describe_modules(model: nn.Module) -> Description:
    """Describe each module in one line: its class, options, functions and tensor shapes."""
    descriptions: Description = {}
    first_names: dict[int, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        kind = class_of(module)
        if kind.extra_repr.__module__.startswith("torch."):
            parts = [
                f"{key}={value}"
                for key, value in vars(module).items()
                if key in _TORCH_OPTIONS and isinstance(value, int | float | str)
            ]
        else:
            parts = [module.extra_repr()]
        for key, value in vars(module).items():  # such as an activation
            if inspect.isroutine(value) and not key.startswith("_") and key != "forward":
                parts.append(f"{key}={value.__name__}")
            elif key == "act_fn":
                parts.append(f"{key}={type(value).__name__}")
        for key, tensor in own_tensors(module).items():
            first = first_names.setdefault(id(tensor), f"{name}.{key}")
            parts.append(f"{key}={list(tensor.shape) if first == f'{name}.{key}' else first}")
        if forward := _custom_forward(module):
            parts.append(f"forward={forward}")
        label = kind.__name__ if is_standard(kind) else f"custom {kind.__name__}"
        descriptions[name] = f"{label}({', '.join(filter(None, parts))})"
    return descriptions


def _custom_forward(module: nn.Module) -> str | None:
    """Return the name of a `forward` that was assigned to the module or patched into a standard class."""
    kind = class_of(module)
    forward = getattr(module.forward, "__func__", module.forward)
    if hasattr(forward, "_torchdynamo_orig_callable"):  # torch.compile's wrapper computes the same
        forward = inspect.unwrap(forward)
        forward = getattr(forward, "__func__", forward)
    if forward is kind.forward and (is_standard(forward) or not is_standard(kind)):
        return None
    return str(getattr(forward, "__name__", type(forward).__name__))


def hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_standard(code: object) -> bool:
    """Return whether a class or a function is ours or torch's."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in STANDARD


def class_of(module: nn.Module) -> Any:
    """Return the module's class, without the subclass that FSDP makes of it."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed"))
