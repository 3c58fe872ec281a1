"""Keep the user's API keys out of the programs that we start, and out of text that is shown or saved."""

import os
import re
from collections.abc import Mapping
from typing import Any, TextIO, TypeVar

from forge_lab.errors import HIDDEN

T = TypeVar("T")
_NAME = re.compile(r"(?i)(?:(?:^|_)(?:(?:API)?KEY|TOKEN|SECRET)|PASSWORD)$")
_SHORTEST = 8  # a shorter value, as in SORT_KEY=2, is a setting
_LOGIN = re.compile(r"(?<=://)[^\s/@]+(?=@)")
_QUERY = re.compile(r"(?i)([?&][\w-]{0,30}(?:key|token|secret|signature|password)=)[\w%.~+/-]{8,}")
# Keys that no variable need hold: those of OpenAI, Anthropic, the Hub and GitHub.
_KEY = re.compile(r"\b(?:sk-[\w-]{20,}|(?:hf|gh[pos])_[A-Za-z0-9]{30,})")
# `text_key` and `mask_token` are settings, so one counts as a key only with a telling name or a random value.
_KEY_SETTING = re.compile(r"(?i)(?:api|access|auth|hf|hub|wandb|openai)_?(?:key|token)$|secret|password")
_RANDOM = re.compile(r"(?=.*\d)[\w.~+/=-]{16,}")


def without_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without the variables that hold a key, such as OPENAI_API_KEY and HF_TOKEN."""
    return {name: value for name, value in environment.items() if not _is_key(name, value)}


def hide_keys(content: T, *more: str) -> T:
    """Replace the keys in a text, or in each text of a JSON value.

    Those are the keys of this process's environment, the keys `more`, those of a known form, and a URL's login.
    """
    found = [value.strip() for name, value in os.environ.items() if _is_key(name, value)]
    keys = sorted(filter(None, [*found, *more]), key=len, reverse=True)

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: hide(item) for name, item in value.items()}
        if isinstance(value, list):
            return [hide(item) for item in value]
        if not isinstance(value, str):
            return value
        for key in keys:
            value = value.replace(key, HIDDEN)
        return _KEY.sub(HIDDEN, _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(HIDDEN, value)))

    return hide(content)


def keys_in(settings: Mapping[str, Any]) -> list[str]:
    """Return the values, at any depth, of the settings that are named as keys are, such as `api_key`."""
    keys = []
    for name, value in settings.items():
        if isinstance(value, dict):
            keys += keys_in(value)
        elif isinstance(value, str) and _is_key(str(name), value):
            keys += [value] if _KEY_SETTING.search(name) or _RANDOM.fullmatch(value) else []
    return keys


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings without the keys in them. A path that exists stays whole, because a resume needs it."""
    keys = keys_in(settings)
    return {
        name: value if isinstance(value, str) and os.path.exists(value) else hide_keys(value, *keys)  # noqa: PTH110
        for name, value in settings.items()
    }


class Hiding:
    """Wraps a text stream, and applies `hide_keys` to what is written to it."""

    def __init__(self, stream: TextIO, *more: str) -> None:
        self._stream, self._more = stream, more

    def write(self, text: str) -> int:
        self._stream.write(hide_keys(text, *self._more))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_key(name: str, value: str) -> bool:
    return len(value.strip()) >= _SHORTEST and _NAME.search(name) is not None
