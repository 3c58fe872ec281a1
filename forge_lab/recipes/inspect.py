"""What a set of shards holds."""

from itertools import islice
from pathlib import Path
from typing import Any

from forge_lab.data.shards import SPLITS, Shards

_EXCERPT = 100  # characters of a row that the text report shows


def inspect(path: str | Path, rows: int = 3) -> dict[str, Any]:
    """Verify the shards, and describe them with their first `rows` documents, training documents first."""
    shards = Shards(path)
    shards.verify()
    documents = [document.tolist() for document in islice(shards.documents(), rows)]
    return {
        **summary(shards),
        "rows": [{"input_ids": ids, "labels": ids} for ids in documents],
        "excerpts": [shards.tokenizer.decode(ids[:_EXCERPT])[:_EXCERPT] for ids in documents],
    }


def summary(shards: Shards) -> dict[str, Any]:
    """The counts, without reading any token."""
    return {
        "format": shards.manifest["format"],
        "format_version": shards.manifest["format_version"],
        "documents": shards.count_documents(),
        "tokens": shards.count_tokens(),
        "splits": {
            split: {"documents": shards.count_documents(split), "tokens": shards.count_tokens(split)}
            for split in SPLITS
        },
        "vocab_size": shards.vocab_size,
        "tokenizer_sha256": shards.tokenizer.sha256,
        "skipped": shards.manifest["origin"].get("skipped", {}),
    }


def describe(report: dict[str, Any]) -> str:
    """The result of `inspect` or `summary`, for people."""
    lines = [f"{'format':<11}{report['format']}, version {report['format_version']}"]
    for name, counts in {"all": report, **report["splits"]}.items():
        lines.append(f"{name:<11}{counts['documents']:,} documents, {counts['tokens']:,} tokens")
    lines.append(f"{'tokenizer':<11}{report['vocab_size']:,} ids, hash {report['tokenizer_sha256'][:12]}")
    lines += [f"{'left out':<11}{reason}: {count:,}" for reason, count in report["skipped"].items()]
    for number, (row, excerpt) in enumerate(
        zip(report.get("rows", []), report.get("excerpts", []), strict=True)
    ):
        lines.append(f"{f'row {number}':<11}{len(row['input_ids']):,} tokens: {excerpt!r}")
    return "\n".join(lines)
