"""Choosing which files of a folder are its data, and which are its README, metadata or scripts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain, islice
from pathlib import Path

from forge_lab.data.formats.recognise import is_clutter, is_documentation
from forge_lab.data.shards import MANIFEST, UNFINISHED, has_our_file
from forge_lab.data.splits import splits_of
from forge_lab.data.text import files
from forge_lab.data.text.files import NotTextError, SourceFile, open_text
from forge_lab.data.text.private import GitIgnore, is_credentials
from forge_lab.errors import ForgeError
from forge_lab.paths import refuse_pointer
from forge_lab.settings import ReadSettings
from forge_lab.storage import read_json

# A folder with more source files than this is code, unless its records are this many times as large as the rest.
MAX_SCRIPTS, RECORDS_OUTWEIGH = 3, 10
_CONFIG_ENDINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".log")
_UNREADABLE_DATA = re.compile(
    r"\.(zip|tar|tgz|7z|rar|lz4|br|xlsx?|ods|docx?|pdf|epub|avro|orc|h5|hdf5|sqlite3?|db|mds|lance|msgpack|tfrecord.*)"
)
# A JSON file of one object with such a name describes the data, even if it has a field `text` or `code`.
_METADATA = re.compile(
    r"(.*[-_.])?(meta(data)?|info|stats|statistics|config|schema|manifest|croissant)\.json", re.IGNORECASE
)


def files_in(folder: Path, settings: ReadSettings, notes: Counter[str]) -> list[SourceFile]:
    """Return the files to read under `folder`, in order, and count the others in `notes`.

    Raises if its data cannot be read, so that a README or metadata is never converted in the data's place.
    """
    ignored = walk(folder, notes)
    found = without_credentials([path for path in ignored if not ignored[path]], notes)
    if not (listed := [path for path in ignored if ignored[path]]):
        return choose_data(folder, found, settings, notes)
    notes[f"files that .gitignore lists left out ({names_of(listed)})"] += len(listed)
    chosen = [] if all(map(is_documentation, found)) else choose_data(folder, found, settings, notes)
    # A test split is no training data, even if Git ignores its counterpart.
    unread = {
        path for path in listed if files.is_prose(path) or files.ending_of(path) in files.RECORD_ENDINGS
    }
    sources = dict.fromkeys([*(file.path for file in chosen), *unread], folder)
    splits = splits_of(sources, records=_records_among(chosen), unread=unread)
    for file in chosen:
        file.split = splits[file.path]
    if not any(file.split == "train" for file in chosen):
        raise ForgeError(
            f"{folder} has nothing to train on but files that Git ignores ({names_of(listed)}), and those may be "
            "private. To read them, name them as sources, or remove them from .gitignore."
        )
    return chosen


def assign_splits(named_by: Mapping[SourceFile, Path], notes: Counter[str]) -> None:
    """Set the split of each file, given the source that named it, and list the held-out ones in `notes`."""
    sources = {file.path: source for file, source in named_by.items()}
    splits = splits_of(sources, records=_records_among(named_by))
    splits |= {file.path: file.split for file in named_by if file.split != "train"}
    if "train" not in splits.values():
        raise ForgeError(
            f"{', '.join(dict.fromkeys(map(str, sources.values())))} has only validation and test splits "
            f"({names_of(splits)}). Add the training split, or name one file alone to read it anyway."
        )
    for file in named_by:
        file.split = splits[file.path]
    for split, fate in (("val", "taken for validation"), ("test", "of the test split left out")):
        if held := [path for path in splits if splits[path] == split]:
            shown = (path.relative_to(sources[path].parent).as_posix() for path in held)
            notes[f"files {fate} ({names_of(shown)})"] = len(held)


def walk(folder: Path, notes: Counter[str]) -> dict[Path, bool]:
    """Return each file under `folder`, and whether Git ignores it. Skip hidden ones, clutter and folders of shards."""
    return dict(_walk(folder, notes, GitIgnore.above(folder.resolve()), folder.resolve()))


def _records_among(chosen: Iterable[SourceFile]) -> set[Path]:
    """Return the files that are named like records and read as such."""
    return {f.path for f in chosen if not f.among_code and files.ending_of(f.path) in files.RECORD_ENDINGS}


def choose_data(
    folder: Path, found: list[Path], settings: ReadSettings, notes: Counter[str]
) -> list[SourceFile]:
    """Return the data among the files `found` in `folder`.

    Of a folder of code, that is every file. Of any other, it is the records and the prose, without the README,
    metadata and scripts that came with them.
    """
    as_code = [SourceFile(path, settings) for path in found]
    content = [path for path in found if not is_documentation(path)]
    endings = _record_endings(content, settings)
    tables = [path for path in content if files.ending_of(path) in endings]
    others = [path for path in content if files.ending_of(path) not in endings]
    prose = [path for path in others if files.is_prose(path)]
    sources = (path for path in others if not files.is_prose(path) and _is_text(path, settings))
    scripts = list(islice(sources, MAX_SCRIPTS + 1))
    if len(scripts) > MAX_SCRIPTS:
        if not _records_outweigh(tables, chain(prose, scripts, sources), settings):
            return as_code
        prose, others = [], []  # a repository that publishes a data set: its text files belong to the code
    _refuse_unreadable(folder, content, endings, others)

    # A JSON file with a single object may be metadata or a record, so it does not count towards the records.
    objects = {path for path in tables if files.is_one_object(path, settings)}
    mostly_records = total_size(set(tables) - objects) > total_size([*prose, *scripts, *objects])
    has_prose = any(_is_text(path, settings) for path in prose)
    binary = [] if has_prose else [path for path in others if path not in scripts]
    only_configs = all(path.suffix in _CONFIG_ENDINGS for path in scripts) and (binary or has_prose or tables)
    if scripts and not mostly_records and not only_configs:
        return as_code

    suspects = objects if mostly_records or not has_prose else tables
    records = set(tables) - {path for path in suspects if not files.has_records(path, settings)}
    records -= {path for path in objects if _METADATA.fullmatch(path.name)}
    if not records and not has_prose:
        if binary:  # the error from reading the largest one names the cause
            return [SourceFile(max(binary, key=lambda path: path.stat().st_size), settings, among_code=False)]
        if found and all(path in objects and _METADATA.fullmatch(path.name) for path in tables):
            raise ForgeError(
                f"{folder} holds no data, only {names_of(found)}. To convert such a file, name it."
            )
        records = set(tables)
    chosen = records.union(path for path in others if has_prose and path.suffix not in _CONFIG_ENDINGS)
    if any(path.suffix in (".md", ".rst") for path in prose) and not mostly_records:
        chosen.update(path for path in found if path.suffix in (".md", ".rst"))  # a README is one more page
    if left_out := [path for path in found if path not in chosen]:
        notes[f"files beside the data left out ({names_of(left_out)})"] += len(left_out)
    return [
        SourceFile(path, settings, among_code=path not in records and len(chosen) > 1)
        for path in found
        if path in chosen
    ]


def _refuse_unreadable(folder: Path, content: list[Path], endings: set[str], others: list[Path]) -> None:
    """Raise if the data is missing, as in a clone without Git LFS, or is mostly archives, workbooks and the like."""
    for path in content:
        ending = files.ending_of(path)
        is_data = ending in endings or files.is_prose(path) or _UNREADABLE_DATA.fullmatch(ending)
        if is_data and path.stat().st_size < 200:
            refuse_pointer(path, path.read_bytes())
    packed = [path for path in others if _UNREADABLE_DATA.fullmatch(files.ending_of(path))]
    if 2 * total_size(packed) > total_size(content):
        raise ForgeError(
            f"{packed[0]} cannot be read, and such files are most of {folder}. Unpack them, or save their content as "
            "text, JSON Lines, CSV or Parquet. To convert the other files alone, name them."
        )


def without_credentials(paths: list[Path], notes: Counter[str]) -> list[Path]:
    """Return the paths that are not named like files of passwords or keys, and count the others in `notes`."""
    if secret := list(filter(is_credentials, paths)):
        notes[f"files of credentials left out ({names_of(secret)})"] += len(secret)
    return [path for path in paths if not is_credentials(path)]


def _record_endings(paths: list[Path], settings: ReadSettings) -> set[str]:
    """Return the usual endings of record files, and any other, such as .dat, whose first file holds records."""
    first = {files.ending_of(path): path for path in reversed(paths) if not files.is_prose(path)}
    unusual = first.keys() - files.RECORD_ENDINGS.keys() - set(_CONFIG_ENDINGS)
    return {*files.RECORD_ENDINGS, *(ending for ending in unusual if _has_records(first[ending], settings))}


def _records_outweigh(tables: list[Path], rest: Iterable[Path], settings: ReadSettings) -> bool:
    """Return whether the files among `tables` that hold records are far larger than the `rest`."""
    size = total_size(path for path in tables if _has_records(path, settings))
    return all(RECORDS_OUTWEIGH * so_far < size for so_far in accumulate(p.stat().st_size for p in rest))


def _has_records(path: Path, settings: ReadSettings) -> bool:
    try:
        return files.has_records(path, settings)
    except NotTextError:
        return False


def _walk(
    folder: Path, notes: Counter[str], rules: GitIgnore, place: Path, above: tuple[Path, ...] = ()
) -> Iterator[tuple[Path, bool]]:
    """Do what `walk` does. `place` is the folder's absolute path, as `rules` know it."""
    above, rules = (*above, folder.resolve()), rules.inside(place)
    listed = _saved_dataset_files(folder)
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            notes["hidden files and folders left out"] += 1
        elif is_clutter(path):
            notes["checksums, caches and markers such as _SUCCESS left out"] += 1
        elif listed and path.suffix == ".arrow" and path not in listed:
            notes["Arrow files of an earlier save_to_disk, which state.json does not list, left out"] += 1
        elif path.is_file():
            yield path, rules.lists(place / path.name)
        elif not path.is_dir() or path.resolve() in above:
            notes["special files, and broken or circular links, left out"] += 1
        elif has_our_file(path, MANIFEST) or has_our_file(path, UNFINISHED):
            notes["folders of shards left out"] += 1
        else:
            all_ignored = rules.lists(place / path.name)  # no rule can bring back a file in an ignored folder
            inner = _walk(path, notes, GitIgnore() if all_ignored else rules, place / path.name, above)
            yield from ((file, all_ignored or ignored) for file, ignored in inner)


def _saved_dataset_files(folder: Path) -> set[Path]:
    """Return the Arrow files that a folder from `save_to_disk` lists, and raise if one is missing."""
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return set()
    listed = {folder / entry["filename"] for entry in read_json(folder / "state.json").get("_data_files", [])}
    if missing := [path for path in listed if not path.is_file()]:
        raise ForgeError(f"{min(missing)} is missing, and state.json lists it. Copy the data set again.")
    return listed


def _is_text(path: Path, settings: ReadSettings) -> bool:
    try:
        with open_text(path, settings.encoding) as text:
            return bool(text.read(1024).strip())
    except NotTextError:
        return files.columnar_format(path) is not None


def total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def names_of(paths: Iterable[Path | str]) -> str:
    """List the first few file names, for a note or an error."""
    names = sorted({path if isinstance(path, str) else path.name for path in paths})
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)
