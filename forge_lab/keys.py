"""Keep the user's API keys out of the programs that we start, and out of text that is shown or saved."""

import os
import re
from collections.abc import Mapping

_NAME = re.compile(r"(?i)(?:^|_)(?:(?:API)?KEY|TOKEN|SECRET|PASSWORD)$")
_SHORTEST = 8  # a shorter value, as in SORT_KEY=2, is a setting
_LOGIN = re.compile(r"(?<=://)[^\s/@]+(?=@)")
HIDDEN = "***"


def without_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without the variables that hold a key, such as OPENAI_API_KEY and HF_TOKEN."""
    return {name: value for name, value in environment.items() if not _is_key(name, value)}


def hide_keys(text: str, *more: str) -> str:
    """Replace the keys of this process's environment, the keys `more`, and the login of any URL in `text`."""
    keys = [value.strip() for name, value in os.environ.items() if _is_key(name, value)]
    for key in sorted(filter(None, [*keys, *more]), key=len, reverse=True):
        text = text.replace(key, HIDDEN)
    return _LOGIN.sub(HIDDEN, text)


def _is_key(name: str, value: str) -> bool:
    return len(value.strip()) >= _SHORTEST and _NAME.search(name) is not None
