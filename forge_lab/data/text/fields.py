"""A record's fields: their normalised names, and their values checked as text or as lists."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

from forge_lab.errors import ForgeError


@lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """Normalise a key for comparison: lower case, stripped, with underscores for spaces."""
    return str(key).strip().lower().replace(" ", "_")


def fields_of(record: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Return the record with normalised keys. NaN, which pandas writes for a missing value, becomes None."""
    fields = {field_name(key): None if is_missing(value) else value for key, value in record.items()}
    if len(fields) < len(record):
        names = sorted(map(field_name, record))
        twice = next(name for name, following in pairwise(names) if name == following)
        raise ForgeError(f"{place} has the field {twice} twice, in different spellings. Rename one of them.")
    return fields


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_json_cell(value: Any) -> Any:
    """Parse a string as JSON, which is how tables store lists and objects. Return None if it is not JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def as_list(value: Any, name: str, place: str) -> list[Any]:
    if not isinstance(value := parse_json_cell(value), list):
        raise ForgeError(
            f"{place} should have a list in {name} (in a table, written as JSON). Fix that record."
        )
    return value


def as_text(value: Any, place: str) -> str:
    """Check that `value` is valid text, and return it. A missing value gives the empty string."""
    if not isinstance(value, str):
        if is_missing(value):
            return ""
        raise ForgeError(
            f"{place} has {type(value).__name__} where text should be. Fix it, or check text_key."
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ForgeError(
                f"{place} holds half of a character ({value[error.start]!a}). Fix or remove that record."
            ) from None
    return value
