"""Recognising a data set's own training, validation and test splits by the names of its files and folders."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

# The words of the `datasets` library, and a few more. The splits are ordered from least to most held out.
_WORDS = {
    "train": "train|training",
    "val": "val|valid|validation|dev",
    "test": "test|testing|devtest|eval|evaluation|hold[-_]?out|held[-_]?out",
}
_WORD = re.compile(
    f"(?<![a-z])(?:{'|'.join(f'(?P<{split}>{words})' for split, words in _WORDS.items())})"
    "(?:[-_ ]?(?:set|data|split))?(?![a-z])"
)
# A file's ending, unless it is the split's word, as in corpus.dev.
_ENDING = re.compile(
    rf"(\.(?!({'|'.join(_WORDS.values())})\b)[a-z]\w*)?(\.(gz|zstd?|xz|bz2))?$", re.IGNORECASE
)
# train.py and test.py, or training.md and evaluation.md, are named after their subject.
_CODE_OR_PAGE = re.compile(
    r"\.(py[ix]?|ipynb|(ba|z)?sh|bat|ps1|slurm|sbatch|[ch](c|pp|xx)?|cuh?|hip|[cm]?[jt]sx?|rs|go|java|kt|scala|cs|swift"
    r"|rb|php|pl|lua|r|jl|m|sql|cmake|mk|ya?ml|toml|ini|cfg|conf|gin|log|mdx?|rst)",
    re.IGNORECASE,
)


class _Mark(NamedTuple):
    """The split that a name mentions, and the name's other letters: ("val", "wiki") for wiki.valid.01."""

    split: str
    rest: str


def split_named(name: str) -> str:
    """Return the split that a name such as validation_matched mentions: "val", "test", or else "train"."""
    return _mark(name).split or "train"


def is_code_or_page(path: Path) -> bool:
    """Return whether the name is that of source code, its configuration or a page of documentation."""
    return bool(_CODE_OR_PAGE.fullmatch(path.suffix))


def splits_of(files: Mapping[Path, Path], records: Collection[Path]) -> dict[Path, str]:
    """Return "train", "val" or "test" for each file. If all are of one split, that is what the user asked for.

    A word such as test or dev in a name is enough for a file of records. Other names use those words too, so plain
    text must have no other name (dev.txt) or a counterpart (wiki.train.txt). Beside code, only a counterpart for
    training counts. Code itself is split only if every file lies in a folder such as train/ or test/.

    Args:
        files: Each file, with the source that the user named for it: itself, or a folder above it.
        records: The files that are known to be data: records or token shards.
    """
    marks = _marks(files)
    folders = {path: max(marked[:-1], key=_strength, default=_Mark("", "")) for path, marked in marks.items()}
    if all(mark.split and not mark.rest for mark in folders.values()) and "train" in dict(folders.values()):
        splits = {path: mark.split for path, mark in folders.items()}
    else:
        named = {
            path: max(marked[::-1], key=_strength)
            for path, marked in marks.items()
            if not is_code_or_page(path)
        }
        has_code = any(is_code_or_page(path) and path.suffix not in (".md", ".rst") for path in files)
        kin: defaultdict[tuple[str, str], set[str]] = defaultdict(set)  # the splits of otherwise equal names
        for path, mark in named.items():
            kin[mark.rest, _ending(path)].add(mark.split)
        splits = dict.fromkeys(files, "train")
        for path, (split, rest) in named.items():
            others = kin[rest, _ending(path)] - {split}
            paired = "train" in others | kin["", _ending(path)]
            if paired or path in records or (not has_code and (others or not rest)):
                splits[path] = split or "train"
    return splits if len(set(splits.values())) > 1 else dict.fromkeys(files, "train")


def _marks(files: Mapping[Path, Path]) -> dict[Path, list[_Mark]]:
    """Mark each file's folders and then its own name. Folders that all share, or above a source, say nothing."""
    absolute = {path: Path(os.path.abspath(path)) for path in files}  # noqa: PTH100 (links keep their names)
    shared = len(Path(os.path.commonpath([path.parent for path in absolute.values()] or [Path("/")])).parts)
    marks = {}
    for path, source in files.items():
        depth = max(len(path.relative_to(source).parts), 1) + 1
        *folders, name = absolute[path].parts[shared:][-depth:]
        marks[path] = [*map(_mark, folders), _mark(_ENDING.sub("", name))]
    return marks


def _mark(name: str) -> _Mark:
    """Mark a name by the last word for a split in it. Without one, the split is ""."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    split = ""
    if found := list(_WORD.finditer(name)):
        split, name = str(found[-1].lastgroup), name[: found[-1].start()] + name[found[-1].end() :]
    return _Mark(split, re.sub(r"\d+-of-\d+|[\W\d_]", "", name))


def _strength(mark: _Mark) -> tuple[bool, int]:
    """Rank a path's marks: a name that is only a split's word comes first, and then the most held out."""
    return bool(mark.split and not mark.rest), ["", *_WORDS].index(mark.split)


def _ending(path: Path) -> str:
    return path.name.removeprefix(_ENDING.sub("", path.name)).lower()
