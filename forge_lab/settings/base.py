"""The base class of all settings: it refuses unknown names, and converts text to the declared types."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from forge_lab.errors import ForgeError, suggestion
from forge_lab.paths import user_path

S = TypeVar("S", bound="Settings")
F = TypeVar("F", bound=Callable[..., Any])
# The settings whose text is a list with commas.
LISTS = (
    *("mix", "tasks", "code", "lora_targets", "reward", "report_to"),
    *("fim_extra_tokens", "include_dirs", "defines"),
)


def combine(name: str, earlier: Any, later: Any) -> Any:
    """Return the value of a setting that is given twice: both parts of a list. Refuse two values of any other."""
    if earlier == later:
        return later
    if name in LISTS and all(isinstance(value, str) for value in (earlier, later)):
        return f"{earlier},{later}"
    hint = " To pretrain on several folders, use --mix a=0.7,b=0.3." if name == "data_dir" else ""
    raise ForgeError(f"{name} is given twice, as {str(earlier)!r} and {str(later)!r}. Give one value.{hint}")


class Settings(BaseModel):
    """A job's settings. Flags, notebook parameters and saved settings all come from one such class.

    A shell and papermill deliver `false`, `3e-4`, `1e4` and `none` as text or as the wrong kind of number;
    each becomes the declared type here. Anything invalid raises `ForgeError`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise ForgeError("\n".join(self._explain(problem) for problem in error.errors())) from None
        except RecursionError:
            raise ForgeError("A setting's value is nested too deeply. Check its brackets.") from None

    def given(self) -> dict[str, Any]:
        """Return the settings that were set explicitly, without those left at their defaults."""
        return self.model_dump(exclude_unset=True)

    def with_defaults(self: S, defaults: Mapping[str, Any]) -> S:
        """Return a copy in which `defaults`, by name, fill the settings that were not set explicitly."""
        return type(self)(**{**defaults, **self.given()})

    def replace(self: S, **changes: Any) -> S:
        """Return a validated copy with `changes` applied."""
        return type(self)(**{**self.given(), **changes})

    @field_validator("*", mode="before")
    @classmethod
    def _coerce(cls, value: Any, info: ValidationInfo) -> Any:
        """Convert a value from a shell or papermill to the field's declared type, before pydantic validates it."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        types = get_args(annotation) or (annotation,)
        if isinstance(value, bool):
            if str in types:  # papermill reads the word True as a boolean
                return str(value)
            if int in types or float in types:
                raise ValueError("it should be a number")
            return value
        if isinstance(value, str) and type(None) in types and value.lower() in ("none", "null"):
            return None
        if Path in types and isinstance(value, (str, int, Path)):
            if value == "":
                raise ValueError("a path cannot be empty")
            return user_path(str(value))
        if str in types and isinstance(value, Path):
            return str(value)
        if int in types and isinstance(value, (str, int, float)):
            with contextlib.suppress(InvalidOperation):
                if (number := Decimal(value)).copy_abs() >= 2**63:
                    raise ValueError("it is too large")
                return number if isinstance(value, str) else value
        return value

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        """Turn one of pydantic's validation errors into a sentence."""
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return reason
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"There is no setting {name}. {suggestion(name, cls.model_fields)}"
        return f"{name} cannot be {str(problem['input'])[:200]!r}: {reason.replace('Input should', 'it should')}."


def takes_flags(*kinds: type[Settings]) -> Callable[[F], F]:
    """Declare that a function's `**flags` are the fields of these settings classes.

    Its signature and docstring then list them, so that `help` shows them and Jupyter completes them.
    """

    def declare(function: Any) -> Any:
        signature = inspect.signature(function)
        own = {name: each for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
        fields = {
            name: field for kind in kinds for name, field in kind.model_fields.items() if name not in own
        }
        flags = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation
            )
            for name, field in fields.items()
        ]
        function.__signature__ = signature.replace(parameters=[*own.values(), *flags])
        function.__doc__ = f"{inspect.getdoc(function)}\n\nFlags:" + "".join(
            f"\n    {name}: {field.description}" for name, field in fields.items()
        )
        function.settings_classes = kinds
        return function

    return declare
