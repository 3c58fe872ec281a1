"""Describing the user's own code in a model, a loss or an optimizer, so that an edited one does not resume a run.

The description maps names to text. It is stored with each checkpoint and compared, and never imported or run.
"""

import dis
import functools
import hashlib
import inspect
import re
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

Description = dict[str, str]
_CODE = "bytecode of Python "
_THIS_PYTHON = f"{_CODE}{sys.version_info.major}.{sys.version_info.minor}:"
_TORCH_STATE = frozenset(vars(nn.Module()))
_SCALARS = (int, float, str, type(None))
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_LONGEST = 1000  # members of a container that are read
# These may lie outside the installed packages. `transformers_modules` is the code that comes with a model.
_LIBRARIES = frozenset(
    {"forge_lab", "torch", "transformers", "transformers_modules", *sys.stdlib_module_names}
)
_SHOWN = 5  # edits that an error lists


def describe_code(objective: nn.Module, optimizer: object = None) -> Description:
    """Describe each function that no installed library defines, and the numbers, text and functions that it reads.

    Comments, layout and tensors are left out. Of a standard objective and model, only the objective's options remain.
    """
    walk = _Walk()
    walk.module("objective", objective, with_options=True)
    walk.found["your methods"] = ", ".join(sorted(walk.methods)) or "none"
    if optimizer:
        walk.value("optimizer", optimizer)
    return walk.found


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
    return "".join(lines[:_SHOWN])


def has_own_code(model: nn.Module) -> bool:
    """Return whether any of the model's modules has a method or a forward hook that the user wrote."""
    walk = _Walk()
    walk.module("model", model, with_options=False)
    return any(text.startswith(_CODE) for text in walk.found.values())


def own_methods(model: nn.Module) -> list[str]:
    """Return the names of the methods that the user wrote for the model's modules."""
    walk = _Walk()
    walk.module("model", model, with_options=False)
    return sorted(walk.methods)


class _Walk:
    """Collects a description in `found`, and the names of the user's methods in `methods`."""

    def __init__(self) -> None:
        self.found: Description = {}
        self.methods: set[str] = set()
        self._seen: dict[tuple[int, object], object] = {}  # holds each object, so that its id stays its own

    def module(self, name: str, module: nn.Module, *, with_options: bool) -> None:
        """Describe a tree of modules: the user's own, the torch layers in those, and what is patched into others."""
        kind = _class_of(module)
        if with_options := with_options or _is_own(kind.__module__):
            self.found[name] = kind.__name__
        self._class(kind)
        for key, value in vars(module).items():
            if key not in _TORCH_STATE and (with_options or _holds_own_function(value)):
                self.value(f"{name}.{key}", value)
                if key == "forward" and _holds_own_function(value):
                    self.methods.add(f"{name}.{key}")
        for number, hook in enumerate((*module._forward_pre_hooks.values(), *module._forward_hooks.values())):
            self.value(f"hook {number} of {name}", hook, words=())
        for key, child in module.named_children():
            of_torch = _class_of(child).__module__.startswith("torch.nn.")
            self.module(
                f"{name}.{key}".removeprefix("objective."), child, with_options=with_options and of_torch
            )

    def value(self, name: str, value: Any, words: Collection[str] | None = None) -> None:
        """Describe a value. Of an object, only the attributes in `words` are read, if those are given."""
        if _is_plain(value):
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
        elif self._is_new(value, words):
            if _is_own(type(value).__module__):
                self._class(type(value))
            for key, part in _parts(value, words):
                self.value(f"{name}.{key}", part, words)

    def _class(self, kind: type) -> None:
        for base in filter(self._is_new, kind.__mro__):
            for key, member in list(vars(base).items()):
                name = f"{base.__name__}.{key}"
                if function := _own_function(member):
                    self.methods.add(name)
                    self._function(name, function)
                elif _is_own(base.__module__) and not key.startswith("_"):
                    self.value(name, member)

    def _function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        self.found[name] = _THIS_PYTHON + _digest(_text(code))
        if not self._is_new(function):
            return
        steps = list(_instructions(code))
        words = frozenset(step.argval for step in steps if isinstance(step.argval, str))
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables = {key: function.__globals__[key] for key in sorted(read & function.__globals__.keys())}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[key] = cell.cell_contents
        variables["the defaults"] = [function.__defaults__, function.__kwdefaults__]
        for key, value in variables.items():
            self.value(f"{key} in {name}", value, words)

    def _is_new(self, value: object, words: object = None) -> bool:
        is_new = (id(value), words) not in self._seen
        self._seen[id(value), words] = value
        return is_new


def _class_of(module: nn.Module) -> type:
    """Return the module's class, without the subclass that FSDP makes of it."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed"))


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
    if isinstance(value, property):
        return _own_function(value.fget)
    wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return wrapped and _own_function(wrapped)


def _holds_own_function(value: Any) -> bool:
    return _own_function(value.func if isinstance(value, functools.partial) else value) is not None


def _parts(value: Any, words: Collection[str] | None) -> list[tuple[Any, Any]]:
    """Return the members of a container, or the attributes of an object, that code may read."""
    if isinstance(value, list | tuple):
        return list(enumerate(value[:_LONGEST]))
    if isinstance(value, dict):
        return [(key, part) for key, part in list(value.items())[:_LONGEST] if _is_plain(key)]
    if isinstance(value, ModuleType) and not _is_own(value.__name__):
        return []
    attributes = getattr(value, "__dict__", {}).items()
    is_options = is_dataclass(value) or isinstance(value, SimpleNamespace) or _is_own(type(value).__module__)
    if words is None or (words and isinstance(value, nn.Module)):
        is_read = is_options or isinstance(value, nn.Module)
        return [(key, part) for key, part in attributes if is_read and key not in _TORCH_STATE]
    return [(key, part) for key, part in attributes if key in words]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | set | frozenset):
        return len(value) <= _LONGEST and all(isinstance(part, _SCALARS) for part in value)
    return isinstance(value, _SCALARS)


def _text(value: Any) -> str:
    """Spell a constant or a function's code in the same way in every process."""
    if isinstance(value, CodeType):
        steps = [step for step in dis.get_instructions(value) if step.opname not in ("NOP", "EXTENDED_ARG")]
        offsets = [step.offset for step in steps]
        return " ".join(f"{step.opname} {_text(_argument(value, step, offsets))}" for step in steps)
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
