"""Settings of fill-in-the-middle. They have the names that NeMo and Megatron use, prefixed with `fim_`."""

import json
from typing import Any, Literal

from pydantic import Field, field_validator

from forge_lab.settings.base import Settings

Role = Literal["prefix", "middle", "suffix", "pad", "eod"]


class FimSettings(Settings):
    """Which documents are rearranged, and how."""

    fim_rate: float = Field(0.5, ge=0, le=1, description="chance that a document is rearranged for infilling")
    fim_spm_rate: float = Field(
        0.5, ge=0, le=1, description="chance that the suffix comes first (SPM, not PSM)"
    )
    fim_split_sample: str | None = Field(
        None,
        min_length=1,
        description="a token that separates the files of a repository, such as <|file_sep|>",
    )
    fim_fragment_rate: float = Field(
        0.5, ge=0, le=1, description="chance that each file of a chosen repository is rearranged"
    )
    fim_no_prefix: str | None = Field(
        None, min_length=1, description="text that starts with this string is never rearranged"
    )
    fim_extra_tokens: dict[Role, str] | None = Field(
        None,
        description="other spellings of the sentinels, as prefix=...,middle=...,suffix=...,pad=...,eod=...",
    )

    @field_validator("fim_extra_tokens", mode="before")
    @classmethod
    def _parse_extra_tokens(cls, value: Any) -> Any:
        if not isinstance(value, str) or value.lower() in ("none", "null"):
            return value
        if value.lstrip().startswith("{"):
            return json.loads(value)
        pairs = [pair.partition("=") for pair in value.split(",")]
        tokens = {role.strip(): token.strip() for role, _, token in pairs}
        if len(tokens) < len(pairs):
            raise ValueError("it names a sentinel twice")
        return tokens
