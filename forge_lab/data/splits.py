"""Recognising a data set's own training, validation and test splits by the names of its files and folders."""

import os
import re
from collections.abc import Collection, Mapping
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from forge_lab.data.formats.recognise import is_documentation

# The words of the `datasets` library, and a few more. The splits are ordered from least to most held out.
_WORDS = {
    "train": "train|training",
    "val": "val|valid|validation|dev",
    "test": "tests?|testing|devtest|evals?|evaluation|hold[-_]?out|held[-_]?out",
}
_WORD = re.compile(
    f"(?<![a-z])(?:{'|'.join(f'(?P<{split}>{words})' for split, words in _WORDS.items())})"
    "(?:[-_ ]?(?:set|data|split))?(?![a-z])"
)
# A file's ending, unless it is the split's word, as in corpus.dev.
_ENDING = re.compile(
    rf"(\.(?!({'|'.join(_WORDS.values())})\b)[a-z]\w*)?(\.(gz|zstd?|xz|bz2))?$", re.IGNORECASE
)
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|(ba|z)?sh|bat|ps1|slurm|sbatch|[ch](c|pp|xx)?|cuh?|hip|[cm]?[jt]sx?|rs|go|java|kt|scala|cs|swift"
    r"|rb|php|pl|lua|r|jl|m|hs|exs?|erl|clj|dart|zig|vue|sol|f90|sql|cmake|mk|ya?ml|toml|ini|cfg|conf|gin|log)",
    re.IGNORECASE,
)
_BUILT = re.compile(
    r"\.(json|so|dylib|dll|a|\d+)"
)  # a project's lock files and libraries can outweigh its code
_PAGES = (".md", ".mdx", ".rst")
_SHARD = re.compile(r"\d+-of-\d+")


class _Name(NamedTuple):
    """The name of a file or folder, taken apart. The examples are for wiki.valid_hard.01.

    Attributes:
        folder: The folders above it.
        split: The split that it mentions, or "": "val".
        head: Its letters before the split's word: "wiki".
        rest: All its letters but that word: "wikihard".
        shard: It is numbered like test-00000-of-00002.
    """

    folder: tuple[str, ...]
    split: str = ""
    head: str = ""
    rest: str = ""
    shard: bool = False

    @property
    def rank(self) -> tuple[bool, int]:
        """Of a path's names, one that is only a split's word decides, and then the most held out."""
        return bool(self.split and not self.rest), ["", *_WORDS].index(self.split)


def split_named(name: str) -> str:
    """Return the split that a name such as validation_matched mentions: "val", "test", or else "train"."""
    return _parse(name).split or "train"


def splits_of(
    files: Mapping[Path, Path],
    shards: Collection[Path] = (),
    records: Collection[Path] = (),
    unread: Collection[Path] = (),
) -> dict[Path, str]:
    """Return "train", "val" or "test" for each file. If all are of one split, that is what the user asked for.

    A file or folder is held out if its training counterpart lies beside it: test/ and train/. Data needs less: a
    name that is only the split's word, a shard's number, or a counterpart anywhere. In a software project those
    words have other meanings, so its data needs the counterpart beside it, and its code and pages are never split.

    Args:
        files: Each file, with the source that the user named for it: itself, or a folder above it.
        shards: The files that are token shards. For them the word is enough, in any name.
        records: The files that are read as records, and so are no part of a project.
        unread: The files that serve only as counterparts.
    """
    names = _names(files)
    data = {path for path in files if not (_CODE.fullmatch(path.suffix) or path.suffix.lower() in _PAGES)}
    project = _is_project({path: names[path] for path in files if path not in unread}, data)
    usable = {path: names[path] for path in (data if project else files)}
    known = [name for path in usable if not is_documentation(path) for name in usable[path]]
    beside = {(name.folder, name.rest) for name in known if name.split == "train"}
    training_folders, trained = {folder for folder, _ in beside}, {rest for _, rest in beside}
    counterparts = {"", *trained, *(name.rest for name in known if not name.split)}

    def counts(name: _Name, path: Path) -> bool:
        if name.split == "train" or (name.folder, name.rest) in beside or path in shards:
            return True
        is_free_data = path in records or (path in data and not project)
        is_paired = name.rest in counterparts or name.head in trained
        # Records from two data sets, such as gsm8k_test beside alpaca_train. Prose has titles that end so.
        is_benchmark = path in records and (name.split, name.head) == ("test", name.rest)
        return is_free_data and (
            name.shard or is_paired or (is_benchmark and name.folder in training_folders)
        )

    splits = dict.fromkeys(files, "train")
    for path, parts in usable.items():
        if marked := [name for name in parts if name.split and counts(name, path)]:
            splits[path] = max(marked, key=lambda name: name.rank).split
    return splits if len(set(splits.values())) > 1 else dict.fromkeys(files, "train")


def _is_project(names: Mapping[Path, list[_Name]], data: Collection[Path]) -> bool:
    """Return whether the code outside any split is larger than what would be the training data.

    That is the training split, and the data with the same ending as a held-out file.
    """
    splits = {path: max(parts, key=lambda name: name.rank).split for path, parts in names.items()}
    endings = {path.suffix for path in names if path in data and splits[path]}
    endings = set(filterfalse(_BUILT.fullmatch, endings))
    code = training = 0
    for path, split in splits.items():
        if not split and _CODE.fullmatch(path.suffix):
            code += path.stat().st_size
        elif (split == "train" or (not split and path.suffix in endings)) and not is_documentation(path):
            training += path.stat().st_size
    return code > training


def _names(files: Mapping[Path, Path]) -> dict[Path, list[_Name]]:
    """Parse each file's folders and then its own name. Folders that all share, or above a source, say nothing."""
    absolute = {path: Path(os.path.abspath(path)) for path in files}  # noqa: PTH100 (links keep their names)
    shared = len(Path(os.path.commonpath([path.parent for path in absolute.values()] or [Path("/")])).parts)
    names = {}
    for path, source in files.items():
        depth = max(len(path.relative_to(source).parts), 1) + 1
        *folders, name = absolute[path].parts[shared:][-depth:]
        # train.py, test.py and training.md are named after their subject.
        subject = _CODE.fullmatch(path.suffix) or (path.suffix in _PAGES and path.stem.lower() == "training")
        parts = [*folders, "" if subject else _ENDING.sub("", name)]
        names[path] = [_parse(part, tuple(parts[:level])) for level, part in enumerate(parts)]
    return names


def _parse(name: str, folder: tuple[str, ...] = ()) -> _Name:
    """Take a name apart at the last word for a split in it."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if not (found := list(_WORD.finditer(name))):
        return _Name(folder, rest=_letters(name))
    head, tail = _letters(name[: found[-1].start()]), _letters(name[found[-1].end() :])
    return _Name(folder, str(found[-1].lastgroup), head, head + tail, bool(_SHARD.search(name)))


def _letters(name: str) -> str:
    """Remove punctuation and numbers, such as 01-of-02 and 10k."""
    return re.sub(rf"{_SHARD.pattern}|\d+k(?![a-z])|[\W\d_]", "", name)
