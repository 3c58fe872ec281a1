"""Reporting what a file or folder of shards or text holds."""

from itertools import islice
from pathlib import Path
from typing import Any

from forge_lab.data.examples import Row
from forge_lab.data.shards import FORMAT, SPLITS, Shards, holds_shards
from forge_lab.data.spelling import first_tokens
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.records import texts_in
from forge_lab.errors import ForgeError
from forge_lab.paths import user_path
from forge_lab.settings import ReadSettings

_EXCERPT = 100  # characters of a document that a report shows


def inspect(path: str | Path, rows: int = 3, settings: ReadSettings | None = None) -> dict[str, Any]:
    """Read and check everything at `path`, and return a report that can be saved as JSON.

    For text, which has no tokens yet, the report's `tokens` is None and its `rows` are empty.

    Args:
        path: Shards, or a file or folder of text or records.
        rows: How many documents to include, training documents first.
        settings: How records are read.
    """
    path = user_path(path)
    if not holds_shards(path) and path.exists():
        return _inspect_corpus(Corpus([path], settings), rows)
    shards = Shards(path)
    shards.verify()
    first = list(map(_row_as_lists, islice(shards.rows(), rows)))
    decode = shards.tokenizer.decode if shards.tokenizer else str
    excerpts = [
        decode(first_tokens(shards.tokenizer, row["input_ids"], _EXCERPT))[:_EXCERPT] for row in first
    ]
    return {**summary(shards), "rows": first, "excerpts": excerpts}


def summary(shards: Shards) -> dict[str, Any]:
    """Return the format, the counts and the notes of a set of shards."""
    ours = shards.manifest is not None and shards.formats == {"megatron"}
    return {
        "format": FORMAT if ours else ", ".join(sorted(shards.formats)),
        "sources": shards.sources,
        "documents": shards.count_documents(),
        "tokens": shards.count_tokens(),
        "labelled": shards.labelled,
        "splits": {
            split: {"documents": shards.count_documents(split), "tokens": shards.count_tokens(split)}
            for split in SPLITS
        },
        "shards": sum(map(len, shards.paths.values())),
        "vocab_size": shards.vocab_size,
        "tokenizer_sha256": shards.tokenizer and shards.tokenizer.sha256,
        "notes": shards.notes,
    }


def describe(report: dict[str, Any]) -> str:
    """Format the result of `inspect` or `summary` as text."""
    lines = [("format", report["format"] + (", labelled" if report["labelled"] else ""))]
    if sources := report.get("sources"):
        lines.append(("source", ", ".join(sources[:5]) + ", ..." * (len(sources) > 5)))
    for name, counts in {"all": report, **report.get("splits", {})}.items():
        tokens = "not tokenised yet" if counts["tokens"] is None else f"{counts['tokens']:,} tokens"
        lines.append((name, f"{counts['documents']:,} documents, {tokens}"))
    if "vocab_size" in report:
        tokenizer = (
            f"tokenizer {report['tokenizer_sha256'][:12]}" if report["tokenizer_sha256"] else "no tokenizer"
        )
        lines.append(("vocabulary", f"{report['vocab_size']:,} ids, {tokenizer}"))
    lines += [("note", f"{reason}: {count:,}") for reason, count in report["notes"].items()]
    lines += [(f"row {number}", repr(excerpt)) for number, excerpt in enumerate(report.get("excerpts", []))]
    return "\n".join(f"{name:<12}{text}" for name, text in lines)


def _inspect_corpus(corpus: Corpus, count: int) -> dict[str, Any]:
    report: dict[str, Any] = {"documents": 0, "tokens": None, "labelled": False, "rows": [], "excerpts": []}
    for document, _ in corpus.with_splits():
        if isinstance(document, Row):
            report["tokens"] = (report["tokens"] or 0) + len(document.input_ids)
        report["labelled"] |= (
            document.labels is not None if isinstance(document, Row) else isinstance(document, list)
        )
        report["documents"] += 1
        if report["documents"] > count:
            continue
        if isinstance(document, Row):
            report["rows"].append(_row_as_lists(document))
        excerpt = " | ".join(texts_in(document)) or str(report["rows"][-1]["input_ids"][:_EXCERPT])
        report["excerpts"].append(excerpt[:_EXCERPT])
    if not report["documents"]:
        raise ForgeError(f"{corpus.sources[0]} holds neither shards nor text. Check the path.")
    return {"format": ", ".join(sorted(corpus.formats)), **report, "notes": dict(corpus.notes)}


def _row_as_lists(row: Row) -> dict[str, list[int]]:
    return {"input_ids": row.input_ids.tolist(), "labels": row.labels_or_ids().tolist()}
