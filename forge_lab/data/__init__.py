"""Text, tokenizers, token shards, and the examples that are cut from them. Nothing here imports torch."""

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.examples import IGNORE, Example, Examples, SyntheticExamples, TrainingData
from forge_lab.data.fim import FimTransform, Segment
from forge_lab.data.fim.pieces import Cutter
from forge_lab.data.formats.token_file import Row
from forge_lab.data.loaders.diffusion import diffusion_data, mask_id_of
from forge_lab.data.shards import Shards
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.data.windows import FimWindows, fim_windows, next_token_data, token_streams

__all__ = [
    "IGNORE",
    "Corpus",
    "Cutter",
    "Example",
    "Examples",
    "FimTransform",
    "FimWindows",
    "Layout",
    "Row",
    "Segment",
    "Shards",
    "SyntheticExamples",
    "Tokenizer",
    "TrainingData",
    "diffusion_data",
    "fim_windows",
    "mask_id_of",
    "next_token_data",
    "token_streams",
]
