"""Text to token shards."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from forge_lab.data.corpus import STDLIB, Corpus
from forge_lab.data.shard_writer import ShardWriter, new_shard_folder
from forge_lab.data.shards import MANIFEST, Shards
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError, differences
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ConvertSettings

TOKENIZER_SAMPLE = 100_000_000  # characters from the start of the corpus on which a BPE is trained
_BATCH = 4_000_000  # characters handed to the tokenizer's threads at once

PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "smoke": (STDLIB, {"vocab_size": 1024, "max_documents": 40, "val_fraction": 0.1}),
    "cpu": (STDLIB, {"vocab_size": 4096, "val_fraction": 0.05}),
    "gpu": ("codeparrot/codeparrot-clean", {"max_documents": 400_000, "val_fraction": 0.005}),
}


def convert(
    sources: Sequence[str | Path], out: str | Path, settings: ConvertSettings | None = None
) -> Shards:
    """Tokenise the sources into the folder `out`. If it already holds this very conversion, open that."""
    settings, out = settings or ConvertSettings(), Path(out).expanduser()
    corpus = Corpus(
        sources,
        text_key=settings.text_key,
        dataset_config=settings.dataset_config,
        dataset_split=settings.dataset_split,
    )
    origin = {
        "sources": corpus.sources,
        "fingerprint": corpus.fingerprint(),
        "settings": settings.model_dump(),
    }
    if (out / MANIFEST).exists():
        return _same_conversion(Shards(out), origin)

    with new_shard_folder(out):
        tokenizer = _tokenizer(corpus, settings)
        writer = ShardWriter(
            out,
            tokenizer,
            val_fraction=settings.val_fraction,
            shard_tokens=settings.shard_tokens,
            seed=settings.seed,
        )
        text_bytes = 0
        with tqdm(desc="Tokenising", total=settings.max_documents, unit=" documents", disable=None) as bar:
            for texts in _batches(islice(corpus, settings.max_documents), _BATCH):
                for ids in tokenizer.encode_batch(texts):
                    writer.add(ids)
                text_bytes += sum(len(text.encode()) for text in texts)
                bar.update(len(texts))
        if not text_bytes:
            left_out = "".join(f" Left out: {count} {reason}." for reason, count in corpus.skipped.items())
            raise ForgeError(
                f"There is no text in {', '.join(corpus.sources)}.{left_out} Give text files or JSON Lines."
            )
        writer.finish({**origin, "text_bytes": text_bytes, "skipped": dict(corpus.skipped)})
    return Shards(out)


def preset_shards(
    workspace: Workspace,
    data_dir: Path | None = None,
    source: str | None = None,
    settings: ConvertSettings | None = None,
) -> Shards:
    """A notebook's shards. Those in `data_dir` are opened unless a source or a setting asks for others."""
    out, settings = data_dir or workspace.shards_dir, settings or ConvertSettings()
    if source is None and settings.given().keys() <= {"seed"} and (out / MANIFEST).exists():
        return Shards(out)
    default_source, defaults = PRESETS[workspace.preset]
    if source not in (None, default_source):  # a preset never cuts the user's own corpus short
        defaults = {name: value for name, value in defaults.items() if name != "max_documents"}
    settings = settings.with_defaults({**defaults, "seed": workspace.seed})
    return convert([source or default_source], out, settings)


def _tokenizer(corpus: Corpus, settings: ConvertSettings) -> Tokenizer:
    if settings.tokenizer is not None:
        return Tokenizer.from_pretrained(settings.tokenizer)
    sample = next(_batches(islice(corpus, settings.max_documents), TOKENIZER_SAMPLE), [])
    return Tokenizer.train(sample, settings.vocab_size)


def _batches(texts: Iterable[str], characters: int) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _same_conversion(shards: Shards, origin: dict[str, Any]) -> Shards:
    before = shards.manifest["origin"]
    changes = differences(ConvertSettings(**before["settings"]).model_dump(), origin["settings"])
    if before["fingerprint"] != origin["fingerprint"]:
        other = differences({"sources": before["sources"]}, {"sources": origin["sources"]})
        changes += other or "\n  the source's files have changed"
    if changes:
        raise ForgeError(
            f"{shards.path} holds the shards of another conversion:{changes}\n"
            "Choose another folder, or delete that one if no run needs it."
        )
    return shards
