"""Text, tokenizers, token shards, and the examples that are cut from them. Nothing here imports torch."""

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.diffusion import MaskedExamples, diffusion_data, mask_id_of
from forge_lab.data.examples import IGNORE, Example, Examples, Row, SyntheticExamples, TrainingData
from forge_lab.data.fim import Cutter, FimTransform, FimWindows, Segment, fim_windows
from forge_lab.data.shards import Shards, token_streams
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
    "mask_id_of",
    "next_token_data",
    "token_streams",
]

# Paths of modules that were joined, until their importers have followed.
import importlib as _i, sys as _s  # noqa

_m = {'conversations.answers': 'conversations.chat', 'conversations.end_tokens': 'conversations.chat', 'conversion.shard_folder': 'conversion.writing', 'conversion.shard_writer': 'conversion.writing', 'conversion.words': 'conversion.encoding', 'fim.pieces': 'fim', 'fim.sentinels': 'fim', 'fim.transform': 'fim', 'formats.flat': 'formats.streams', 'formats.megatron': 'formats.streams', 'formats.ndlist': 'formats.matrices', 'formats.torch_lists': 'formats.matrices', 'formats.folders': 'formats.recognise', 'formats.splits': 'splits', 'loaders.diffusion': 'diffusion', 'loaders.padded_rows': 'diffusion', 'loaders.mix': 'mix', 'text.csv_records': 'text.files', 'text.decoding': 'text.files', 'text.json_records': 'text.files', 'text.documents': 'text.records', 'text.fields': 'text.records', 'text.turns': 'text.records', 'text.folder_contents': 'text.folders'}  # fmt: skip # noqa
_s.modules[f'{__name__}.loaders'] = _i.import_module(__name__)
for _old, _new in _m.items():
    _s.modules[f"{__name__}.{_old}"] = _i.import_module(f"{__name__}.{_new}")
_s.modules[f"{__name__}.windows"].__dict__.update(FimWindows=FimWindows, TAIL_SHARE=0.05)
