"""Text, tokenizers, token shards, and the examples that are cut from them. Nothing here imports torch."""

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.diffusion import MaskedExamples, diffusion_data, mask_id_of
from forge_lab.data.examples import IGNORE, Example, Examples, Row, SyntheticExamples, TrainingData
from forge_lab.data.fim import Cutter, FimTransform, FimWindows, Segment, fim_windows
from forge_lab.data.shards import Shards, token_streams
from forge_lab.data.spelling import first_tokens, spell
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.data.windows import next_token_data

__all__ = [
    "IGNORE",
    "Corpus",
    "Cutter",
    "Example",
    "Examples",
    "FimTransform",
    "FimWindows",
    "Layout",
    "MaskedExamples",
    "Row",
    "Segment",
    "Shards",
    "SyntheticExamples",
    "Tokenizer",
    "TrainingData",
    "diffusion_data",
    "fim_windows",
    "first_tokens",
    "mask_id_of",
    "next_token_data",
    "spell",
    "token_streams",
]
