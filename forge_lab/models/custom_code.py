"""Describing a user's code and the options that it reads, so that a resume and `load_built` can refuse an edit.

The description is stored in a run's checkpoints. It is text that is only compared, and never imported or run.

Code is hashed as bytecode, because a class that was sent to another process, or run by `exec`, has no source.
"""

import copy
import dis
import functools
import hashlib
import inspect
import numbers
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab.kernels.transformers_calls import without_hub_kernels
from forge_lab.models.custom_modules import BUILT_FROM, SHOWN, STANDARD, Description, class_of, hooks_of

# These may lie outside the installed packages. `transformers_modules` is the code that comes with a model.
_LIBRARIES = STANDARD | {"transformers", "transformers_modules", *sys.stdlib_module_names}
_ROW_WISE = STANDARD | {"transformers", "peft", "bitsandbytes"}
_CHANGES = "your changes"
_CODE = "bytecode of Python "
_THIS_PYTHON = f"{_CODE}{sys.version_info.major}.{sys.version_info.minor}:"
_TORCH_STATE = frozenset({*vars(nn.Module()), BUILT_FROM})
_SCALARS = (int, float, str, Enum, type(None))
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_LAYOUT = frozenset({"NOP", "EXTENDED_ARG", "PUSH_NULL"})
_LONGEST = 1000  # members of a container that are read
_READS_EVERY_KEY = frozenset({"items", "values", "DICT_MERGE", "getattr", "vars", "asdict"})
_RETURNS_NONE = frozenset({"append", "extend", "update", "__setitem__"})
_SMALL_TENSOR = 16  # numbers


def describe_code(objective: nn.Module, optimizer: object = None, before_step: object = None) -> Description:
    """Describe each function that no installed library defines, and the numbers, text and functions that it reads.

    Comments, layout and weights are left out. Of a standard objective and model, only the objective's options remain.
    """
    swapped = _swapped_layers(getattr(objective, "model", objective))

    def visit(walk: _Walk) -> None:
        walk.module("objective", objective, with_options=True)
        walk.found[_CHANGES] = ", ".join(sorted(walk.changes) + swapped) or "none"
        if optimizer:
            walk.value("optimizer", optimizer)
        if _own_function(before_step):
            walk.value("before_step", before_step)

    return _describe(visit)


def describe_values(values: dict[str, Any]) -> Description:
    """Describe functions and classes by name, as `describe_code` does, without calling them. None is left out."""

    def visit(walk: _Walk) -> None:
        for name, value in values.items():
            if value is not None:
                walk.value(name, value)

    return _describe(visit)


def _describe(visit: Callable[["_Walk"], None]) -> Description:
    visit(first := _Walk(set(), set()))  # to learn which attributes and keys the code names
    visit(second := _Walk(first.words, first.assigned - first.words))
    return second.found


def unchanged(first: Description, last: Description) -> Description:
    """Return the entries that training left as they were. The others, such as a counter, are state and not code."""
    return {name: text for name, text in first.items() if last.get(name) == text}


def edits(before: Description, now: Description) -> str:
    """Return an indented line for each of the first few entries that differ, or "" if none does."""
    lines = []
    for name, was in before.items():
        if (text := now.get(name, was)) == was:
            continue
        if not (was.startswith(_CODE) and text.startswith(_CODE)):
            lines.append(f"\n  {name}: was {was}, now {text}")
        elif was.startswith(_THIS_PYTHON):  # another version's bytecode cannot be compared
            lines.append(f"\n  {name}: its code was edited")
    return "".join(lines[:SHOWN])


def model_edits(before: Description, model: nn.Module) -> str:
    """Like `edits`, for the part of an objective's description that is about its model."""

    def of_model(changes: list[str]) -> str:  # a class's method is compared by its own entry
        return ", ".join(name for name in changes if name.startswith(("a hook of model", "model."))) or "none"

    holder = nn.ModuleDict({"model": model})  # which gives the model's parts the names that an objective does
    now = describe_code(holder)
    del now["objective"]
    now[_CHANGES] = of_model(now[_CHANGES].split(", "))
    return edits(
        before | {_CHANGES: of_model(before[_CHANGES].split(", "))} if _CHANGES in before else before, now
    )


def has_foreign_code(model: nn.Module) -> bool:
    """Return whether any module has a class, method or forward hook that the kit and its libraries did not write."""
    found = _walk_model(model).found
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    return bool(packages - _ROW_WISE) or any(text.startswith(_CODE) for text in found.values())


def own_changes(model: nn.Module) -> list[str]:
    """Name the methods, forward hooks and swapped layers that make `model` compute other than its libraries do."""
    return sorted(_walk_model(model).changes) + _swapped_layers(model)


def _walk_model(model: nn.Module) -> "_Walk":
    walk = _Walk(set(), set())
    walk.module("model", model, with_options=False)
    return walk


class _Walk:
    """Collects a description in `found`.

    Args:
        named: The attributes and keys that the user's code names. Options that it never names do not count.
        unread: The attributes that it assigns and never reads, such as a start time.
    """

    def __init__(self, named: set[str], unread: set[str]) -> None:
        self.found: Description = {}
        self.changes: set[str] = set()  # the user's methods and hooks that take the place of a library's code
        self.words: set[str] = set()  # the names and text in the functions walked
        self.assigned: set[str] = set()
        self._named, self._skipped = named, _TORCH_STATE | unread
        self._seen: dict[int, object] = {}  # holds each object, so that its id stays its own

    def module(self, name: str, module: nn.Module, *, with_options: bool) -> None:
        """Describe a tree of modules: the user's own, the torch layers in those, and what is patched into others."""
        kind = class_of(module)
        if with_options := with_options or _is_own(kind.__module__):
            self.found[name] = kind.__name__
            if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
                self.found[f"the length of {name}"] = str(len(module))
        self._class(kind)
        for key, value in vars(module).items():
            if key not in self._skipped and (with_options or _own_function(value)):
                self.value(f"{name}.{key}", value)
                if key == "forward" and _own_function(value):
                    self.changes.add(f"{name}.{key}")
        if _is_own(kind.__module__):
            self._unsaved_tensors(name, module)
        for number, hook in enumerate(hooks_of(module)):
            function = _own_function(hook) or _own_function(type(hook).__call__)
            if function and _returns_value(function.__code__):  # the others only watch
                self.changes.add(f"a hook of {name}")
                self.value(f"hook {number} of {name}", hook)
            elif function:
                self.found[f"hook {number} of {name}"] = _THIS_PYTHON + _digest(_text(function.__code__))
        for key, child in module.named_children():
            of_torch = class_of(child).__module__.startswith("torch.nn.")
            self.module(
                f"{name}.{key}".removeprefix("objective."), child, with_options=with_options and of_torch
            )

    def _unsaved_tensors(self, name: str, module: nn.Module) -> None:
        """Add a rounded checksum of each tensor that no checkpoint holds, such as random features."""
        buffers = {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
        for key, tensor in sorted((vars(module) | buffers).items()):
            if type(tensor) is Tensor and not (tensor.is_meta or tensor.is_complex() or tensor.is_sparse):
                values = tensor.detach().flatten().cpu().double().nan_to_num(0, 0, 0)
                total = round(float(values @ torch.arange(len(values), device="cpu").double().cos()), 1)
                # The shape is part of the name, so that a cache which has grown is not compared.
                self.found[f"the checksum of {name}.{key} {list(tensor.shape)}"] = f"{total + 0.0:.4g}"

    def value(self, name: str, value: Any) -> None:
        """Describe a value, with the members and attributes that code may read."""
        if _is_plain(value := _as_python(value)):
            text = _text(value)  # a long one is stored as a digest, because it may be a secret
            self.found[name] = text if len(text) <= 16 or isinstance(value, float) else f"#{_digest(text)}"
        elif isinstance(value, functools.partial):
            self.value(name, [value.func, *value.args, value.keywords])
        elif isinstance(value, type):
            self.found[name] = value.__name__
            self._class(value)
        elif function := _own_function(value):
            self._function(name, function)
        elif inspect.isroutine(value):
            self.found[name] = getattr(value, "__name__", "a function")
        elif self._is_new(value):
            if _is_own(type(value).__module__):
                self._class(type(value))
            for key, part in self._parts(value):
                self.value(f"{name}.{key}", part)

    def _parts(self, value: Any) -> list[tuple[Any, Any]]:
        """Return the members of a container, or the attributes of an object, that code may read."""
        if isinstance(value, list | tuple):
            return list(enumerate(value[:_LONGEST]))
        if isinstance(value, ModuleType) and not _is_own(value.__name__):
            return []
        members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        parts = [
            (key, part)
            for key, part in list(members.items())[:_LONGEST]
            if _is_plain(key) and key not in self._skipped
        ]
        named = [(key, part) for key, part in parts if key in self._named]
        if isinstance(value, nn.Module):
            return parts
        # Keys may also be computed. An object from a library may hold anything, so only named attributes count.
        is_options = isinstance(value, dict) or _is_own(type(value).__module__)
        return parts if is_options and (not named or self._named & _READS_EVERY_KEY) else named

    def _class(self, kind: type) -> None:
        for base in filter(self._is_new, kind.__mro__[:-1]):  # without `object`
            is_own = _is_own(base.__module__)
            members = {f"{base.__name__}.{key}": member for key, member in vars(base).items()}
            if not is_own and self._is_new(file := sys.modules.get(base.__module__)):  # it may be patched
                # torch.compile adds its generated functions to the file, under names that begin with "__".
                patched = {key: part for key, part in vars(file or base).items() if not key.startswith("__")}
                members |= {f"{base.__module__}.{key}": part for key, part in patched.items()}
            for name, member in members.items():
                key = name.rpartition(".")[2]
                if function := _own_function(member):
                    self._function(name, function)
                    if not is_own or _has_library_method(base, key):
                        self.changes.add(name)
                elif is_own and not key.startswith("_"):
                    self.value(name, member)

    def _function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        self.found[name] = _THIS_PYTHON + _digest(_text(code))
        if not self._is_new(function):
            return
        steps = list(_instructions(code))
        for step in steps:
            words = step.argval if isinstance(step.argval, tuple | frozenset) else (step.argval, step.opname)
            known = self.assigned if step.opname == "STORE_ATTR" else self.words
            known.update(word for word in words if isinstance(word, str))
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables = {key: function.__globals__[key] for key in sorted(read & function.__globals__.keys())}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[key] = cell.cell_contents
        variables["the defaults"] = [function.__defaults__, function.__kwdefaults__]
        for key, value in variables.items():
            self.value(f"{key} in {name}", value)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new


def _swapped_layers(model: Any) -> list[str]:
    """Name the layers of a transformers model that are another of torch's or transformers' than its config builds."""
    kind = class_of(model)
    if not is_transformers_model(model) or _is_own(kind.__module__) or getattr(model, "is_quantized", False):
        return []
    with torch.device("meta"), without_hub_kernels():
        standard = dict(kind(copy.deepcopy(model.config)).named_modules())
    found = {name: class_of(module) for name, module in model.named_modules() if name in standard}
    return [
        f"{name} as {kind.__name__}"
        for name, kind in found.items()
        if kind is not type(standard[name]) and kind.__module__.startswith(("torch.nn.", "transformers."))
    ]


def _has_library_method(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__[:-1] if not _is_own(base.__module__))


def _returns_value(code: CodeType) -> bool:
    """Return whether a function may return other than None. `lambda *_: seen.append(…)` does not."""
    steps = list(dis.get_instructions(code))
    first_method = next((step.argval for step in steps if step.opname in ("LOAD_METHOD", "LOAD_ATTR")), None)
    if code.co_name == "<lambda>" and first_method in _RETURNS_NONE:
        return False
    return any(
        step.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, step in pairwise(steps)
    )


def is_transformers_model(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")  # without importing transformers
    return module is not None and isinstance(model, module.PreTrainedModel)


def _is_own(module_name: str | None) -> bool:
    """Return whether a Python module is the user's: a notebook, a script, or a file outside the installed packages."""
    name = module_name or "__main__"
    if name.partition(".")[0] in _LIBRARIES:
        return False
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or not re.search("(site|dist)-packages", path)


def _own_function(value: Any) -> FunctionType | None:
    """Return the user's function that `value` is, or that it holds as a method, a property or a decorator does."""
    if isinstance(value, FunctionType) and _is_own(value.__globals__.get("__name__")):
        return value
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        return _own_function(value.__func__)
    if isinstance(value, functools.partial):
        return _own_function(value.func)
    if isinstance(value, property):
        return _own_function(value.fget)
    wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return wrapped and _own_function(wrapped)


def _as_python(value: Any) -> Any:
    """Turn numpy's numbers, a pattern and a small constant tensor into plain values. Devices differ, so it rounds."""
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if (
        type(value) is Tensor
        and value.numel() <= _SMALL_TENSOR
        and not (value.is_meta or value.requires_grad)
    ):
        return [f"{number:.4g}" for number in value.flatten().tolist()]
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | set | frozenset):
        return len(value) <= _LONGEST and all(isinstance(part, _SCALARS) for part in value)
    return isinstance(value, _SCALARS)


def _text(value: Any) -> str:
    """Spell a constant or a function's code in the same way in every process."""
    if isinstance(value, CodeType):
        # Python compiles `F.relu(x)` differently in a file that imports F than in a cell that does not.
        steps = [step for step in dis.get_instructions(value) if step.opname not in _LAYOUT]
        offsets = [step.offset for step in steps]
        text = " ".join(f"{step.opname} {_text(_argument(value, step, offsets))}" for step in steps)
        return text.replace("LOAD_METHOD ", "LOAD_ATTR ")
    return repr(sorted(map(repr, value))) if isinstance(value, set | frozenset) else repr(value)


def _argument(code: CodeType, step: dis.Instruction, offsets: list[int]) -> Any:
    """Return an instruction's argument. A jump's is its target's place in `offsets`, which layout does not change."""
    if step.opcode in _JUMPS:
        return bisect_left(offsets, step.argval)
    return code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
