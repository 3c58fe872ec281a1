"""Describe how a model's modules differ from the standard ones, so that a checkpoint records what it holds.

The record is text in config.json. It is compared with the model that is being loaded, and never imported or run.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import Tensor, nn

from forge_lab.errors import ForgeError

KEY = "custom_modules"
_STANDARD_CODE = ("forge_lab.", "torch.")
_SHOWN = 3  # differences that an error lists
# The options of torch's layers that change what they compute. Their `extra_repr` differs between its versions.
_TORCH_OPTIONS = ("eps", "p", "approximate", "negative_slope", "alpha", "beta", "dim", "max_norm")


def find_custom_modules(model: nn.Module, standard: nn.Module) -> dict[str, str]:
    """Describe, by name, each module of `model` that differs from `standard`. The model's own name is ""."""
    found, expected = _describe_all(model), _describe_all(standard)
    patched = {name for name, module in model.named_modules() if _custom_forward(module)}
    changed = {name: text for name, text in found.items() if name in patched or text != expected.get(name)}
    removed = [name for name in expected if name not in found and name.rpartition(".")[0] not in changed]
    return changed | dict.fromkeys(removed, "nothing")


def check_same_modules(recorded: object, found: Mapping[str, str], folder: object) -> None:
    """Refuse to load a checkpoint whose `recorded` modules are not those `found` in the model."""
    if not isinstance(recorded, dict):
        raise ForgeError(f"{KEY} in the config of {folder} is damaged. Restore it from a copy.")
    names = [name for name in {**recorded, **found} if recorded.get(name) != found.get(name)]
    if not names:
        return
    lines = [
        f"\n  {name or 'the model itself'}: saved as {recorded.get(name, 'standard')}, "
        f"here {found.get(name, 'standard')}"
        for name in names[:_SHOWN]
    ]
    more = f"\n  and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    raise ForgeError(
        f"{folder} holds a model with other modules than the one it is loaded into:{''.join(lines)}{more}\n"
        "Build it in Python as it was trained, and then load the weights:\n"
        f"  model = Transformer(ModelConfig.from_pretrained({str(folder)!r}))  # or your subclass\n"
        "  ...  # make the same changes to it\n"
        f"  model.load_weights({str(folder)!r})\n"
        "`fit` resumes that model, and `complete` generates from it. transformers and llama.cpp cannot run "
        "custom modules, so they cannot be exported. To train a different model, use a new run_dir."
    )


def find_hooks(model: nn.Module) -> dict[str, str]:
    """Describe, by name, each module that has a forward hook of the user's."""
    return {
        f"the forward hook of {name or 'the model'}": "your own"
        for name, module in model.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_STANDARD_CODE)
    }


@torch.no_grad()
def hooks_change_output(model: nn.Module, ids: Tensor) -> bool:
    """Return whether the logits for `ids` differ without the model's forward hooks. Most hooks only watch."""
    modules = list(model.modules())
    with ExitStack() as restore:
        for module in modules:
            restore.enter_context(patch.object(module, "training", False))
        hooked = model(ids)
        for module in modules:
            restore.enter_context(patch.multiple(module, _forward_hooks={}, _forward_pre_hooks={}))
        return not torch.equal(hooked, model(ids))


def check_initial_weights(model: nn.Module) -> None:
    """Refuse a layer whose tensors would silently lose the values that its `__init__` gave them on "meta"."""
    for name, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        if unsaved := sorted(buffers.keys() & module._non_persistent_buffers_set):
            raise ForgeError(f"The buffer {name}.{unsaved[0]} would hold no values. Compute it in forward.")
        is_torch_layer = type(module).__module__.startswith("torch.nn.modules.") and not isinstance(
            module, nn.ParameterList | nn.ParameterDict
        )
        unset = buffers if is_torch_layer else own_tensors(module)
        if unset and not hasattr(module, "set_initial_weights"):
            raise ForgeError(
                f"{name}.{next(iter(unset))} would lose the value that __init__ gives it. "
                f"Set it in a method of {type(module).__name__} named set_initial_weights."
            )


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers of the module itself, without those of its children."""
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **{name: buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set},
    }


def _describe_all(model: nn.Module) -> dict[str, str]:
    """Describe each module in one line: its class, options, functions and tensor shapes."""
    descriptions: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        kind = _class_of(module)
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
        label = kind.__name__ if kind.__module__.startswith(_STANDARD_CODE) else f"custom {kind.__name__}"
        descriptions[name] = f"{label}({', '.join(filter(None, parts))})"
    return descriptions


def _class_of(module: nn.Module) -> type[nn.Module]:
    """Return the module's class, without the subclass that FSDP makes of it."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed"))


def _custom_forward(module: nn.Module) -> str | None:
    """Return the name of a `forward` that was assigned to the module or patched into a standard class."""
    kind = _class_of(module)
    forward = getattr(module.forward, "__func__", module.forward)
    if hasattr(forward, "_torchdynamo_orig_callable"):  # torch.compile's wrapper computes the same
        forward = inspect.unwrap(forward)
        forward = getattr(forward, "__func__", forward)
    is_standard = str(getattr(forward, "__module__", "")).startswith(_STANDARD_CODE)
    if forward is kind.forward and (is_standard or not kind.__module__.startswith(_STANDARD_CODE)):
        return None
    return str(getattr(forward, "__name__", type(forward).__name__))
