"""Settings of `forge-lab convert` and notebook 02."""

from pathlib import Path

from pydantic import Field

from forge_lab.settings.base import Settings
from forge_lab.settings.notebook import Seed


class ConvertSettings(Settings):
    """How text is read, tokenised and split."""

    tokenizer: str | None = Field(
        None, description="a Hugging Face tokenizer's name or folder; none trains a byte-level BPE"
    )
    vocab_size: int = Field(32_000, ge=300, le=2**22, description="size of the BPE that is trained")
    text_key: str | None = Field(
        None, description="the field of a record that holds its text; none looks for text, content or code"
    )
    dataset_config: str | None = Field(None, description="configuration (subset) of a Hub data set")
    dataset_split: str = Field("train", description="split of a Hub data set")
    max_documents: int | None = Field(None, ge=1, description="stop after this many documents")
    val_fraction: float = Field(0.02, ge=0, lt=1, description="share of the documents kept for validation")
    shard_tokens: int = Field(100_000_000, ge=1, description="start new shard files after this many tokens")
    seed: Seed = 0


class SourceSettings(Settings):
    """Notebook 02's stand-ins for the command's SRC and --out."""

    source: str | None = Field(None, description="a file, a folder, a data set's name, or stdlib")
    data_dir: Path | None = Field(None, description="where the shards go; notebook 04 has the same parameter")
