"""Settings of `forge-lab convert`, `forge-lab inspect` and notebook 02."""

from typing import Literal

from pydantic import Field, field_validator

from forge_lab.settings.base import Settings
from forge_lab.settings.notebook import Seed


class ReadSettings(Settings):
    """How text and records are read."""

    text_key: str | None = Field(
        None, description="the record field that holds the text; if none, a usual name is looked for"
    )
    encoding: str | None = Field(
        None, description="encoding of files without a byte order mark; if none, UTF-8"
    )
    dataset_config: str | None = Field(None, description="configuration (subset) of a Hub data set")
    dataset_split: str = Field("train", description="the split of a Hub data set to train on")
    max_documents: int | None = Field(
        None,
        ge=1,
        description="stop after this many documents, and as many of a source's own validation split",
    )

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("it should be the name of an encoding, such as cp1252") from None
        return encoding


class ConvertSettings(ReadSettings):
    """How documents are tokenised, split and written."""

    to: Literal["shards", "npy", "ndlist"] = Field("shards", description="the format: shards, npy or ndlist")
    tokenizer: str | None = Field(
        None, description="a Hugging Face tokenizer's name or folder; if none, a BPE is trained on the text"
    )
    vocab_size: int | None = Field(
        None,
        ge=1,
        le=2**22,
        description="vocabulary size of the BPE to train (if none, 32000), or of ids that have no tokenizer",
    )
    chat_template: bool = Field(
        True, description="format conversations with the tokenizer's chat template, if it has one"
    )
    split_sample: str | None = Field(
        None,
        min_length=1,
        description="a separator token such as <|file_sep|>; that string in a text is encoded as the token",
    )
    val_fraction: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="share for validation, if the source has no such split; if none, 0.02 of text and no token ids",
    )
    shard_tokens: int = Field(100_000_000, ge=1, description="start new shard files after this many tokens")
    shard_name: str = Field(
        "train", pattern=r"^\w[\w-]*$", description="training files are called NAME_0, NAME_1 and so on"
    )
    seed: Seed = 0

    @field_validator("shard_name")
    @classmethod
    def _check_shard_name(cls, name: str) -> str:
        if name == "val":
            raise ValueError("the validation files have that name")
        return name
