"""Keep the user's API keys out of the programs that we start, and out of text that is shown or saved."""

import os
import re
from collections.abc import Mapping
from typing import Any, TextIO, TypeVar

from forge_lab.errors import HIDDEN

T = TypeVar("T")
_SHORTEST = 8  # a shorter value, as in SORT_KEY=2, is a setting
# Names that say that their value is a key. Those in a URL's query begin with their `?` or `&`.
_KEY_NAME = re.compile(
    r"(?i)(?:(?:api|access|auth|endpoint|private|secret|hf|hub|wandb|openai)[_-]?(?:key|token)"
    r"|secret|password|^[?&](?:token|[\w-]*signature))$"
)
_POSSIBLE_NAME = re.compile(r"(?i)(?:key|token)$")  # `text_key` and `pad_token` hold text
_LOGIN = re.compile(r"(?<=://)[^\s/@]+(?=@)")
_QUERY = re.compile(r"([?&][\w-]{1,40})=([\w%.~+/-]+)")
# Keys that no variable need hold: those of OpenAI, Anthropic, the Hub and GitHub.
_KNOWN_FORM = re.compile(r"\b(?:sk-[\w-]{20,}|(?:hf|gh[pos])_[A-Za-z0-9]{30,})")


def without_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without the variables that may hold a key, such as OPENAI_API_KEY and HF_TOKEN."""
    return {
        name: value
        for name, value in environment.items()
        if len(value.strip()) < _SHORTEST or not (_KEY_NAME.search(name) or _POSSIBLE_NAME.search(name))
    }


def hide_keys(content: T, *more: str) -> T:
    """Replace the keys in a text, or in each text of a JSON value.

    Those are the keys of this process's environment, the keys `more`, those of a known form, and those in a URL.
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
        value = _LOGIN.sub(lambda m: HIDDEN if ":" in m[0] or _random_length(m[0]) else m[0], value)
        value = _QUERY.sub(lambda m: f"{m[1]}={HIDDEN}" if _is_key(m[1], m[2]) else m[0], value)
        # A run's name may begin with `sk-` too, and hold a short hash.
        return _KNOWN_FORM.sub(lambda m: HIDDEN if _random_length(m[0]) >= 20 else m[0], value)

    return hide(content)


def keys_in(settings: Mapping[str, Any]) -> list[str]:
    """Return the values, at any depth, of the settings that hold a key, such as `api_key`."""
    keys = []
    for name, value in settings.items():
        if isinstance(value, dict):
            keys += keys_in(value)
        elif isinstance(value, str) and _is_key(str(name), value):
            keys.append(value)
    return keys


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings without the keys in them. A path that exists stays whole, because a resume needs it."""
    keys = keys_in(settings)
    return {
        name: value if isinstance(value, str) and os.path.exists(value) else hide_keys(value, *keys)  # noqa: PTH110
        for name, value in settings.items()
    }


class Hiding:
    """Wraps a text stream, and applies `hide_keys`, with the further `keys`, to what is written to it."""

    def __init__(self, stream: TextIO, *keys: str) -> None:
        self._stream, self.keys = stream, list(keys)

    def write(self, text: str) -> int:
        self._stream.write(hide_keys(text, *self.keys))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_key(name: str, value: str) -> bool:
    """Return whether a variable, a setting or a URL's parameter holds a key, by its name or else by its value."""
    if len(value.strip()) < _SHORTEST:
        return False
    return bool(_KEY_NAME.search(name) or (_POSSIBLE_NAME.search(name) and _random_length(value)))


def _random_length(text: str) -> int:
    """Count the characters in runs of letters and digits that are not words.

    Those are very long, or hexadecimal, or change often between digits, small letters and capitals.
    """
    return sum(
        len(run)
        for run in re.findall(r"[A-Za-z0-9]{8,}", text)
        if re.fullmatch(r".{24,}|[a-z\d]{20,}|[A-Z\d]{20,}|[0-9a-fA-F]{12,}", run)
        or len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) ** 2 > len(run)
    )
