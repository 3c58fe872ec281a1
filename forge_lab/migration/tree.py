"""Read the input: each file's text, output name, compiler flags and included headers."""

from __future__ import annotations

import codecs
import os
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration.rules import kind_of
from forge_lab.migration.rules.builds.flags import BuildFlags
from forge_lab.migration.rules.code import Code
from forge_lab.migration.toolchain import NO_FLAGS, Flags

OUTSIDE = "_outside"
_SKIPPED = frozenset([".git", ".hg", ".svn", "__pycache__"])
_SYSTEM = ("/usr/include", "/usr/local/include")  # passing these with -I breaks #include_next
_SOURCES = (".cu", ".hip", ".c", ".cc", ".cpp", ".cxx")
_CUDA = re.compile(rb"\bcuda[A-Z_]|__device__|__global__")
_LARGEST = 16 * 2**20


@dataclass(eq=False)
class File:
    """One input file.

    Attributes:
        path: Its absolute path.
        source: Its path relative to the input folder.
        output: Its path in the port.
        text: Its contents, or None if it is only copied.
        kind: Which rules read it. See `rules.kind_of`.
        link: The target of a symbolic link that stays a link.
        note: A message about it for the report.
        includes: The project file that each of its #include names refers to.
        spellings: How each of those names is written in the port.
        folders: The -I folders that those includes need.
    """

    path: Path
    source: str
    output: str
    text: str | None = None
    kind: str | None = None
    encoding: str = "utf-8"
    link: Path | None = None
    note: str | None = None
    unported: bool = False  # it may contain CUDA, but no rule could read it
    flags: Flags = NO_FLAGS
    includes: dict[str, File] = field(default_factory=dict, repr=False)
    spellings: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)

    def closure(self) -> list[File]:
        """Return this file, followed by every header that it includes directly or indirectly."""
        found = {self.output: self}
        waiting = [self]
        while waiting:
            for header in waiting.pop().includes.values():
                if header.output not in found:
                    found[header.output] = header
                    waiting.append(header)
        return list(found.values())

    def include_folders(self) -> list[str]:
        """Return the -I folders needed to compile this file and its headers."""
        found = [folder for part in self.closure() for folder in part.folders]
        return list(dict.fromkeys([*self.flags.include_dirs, *found]))


def root_of(source: Path) -> Path:
    """Return the folder to which the names of the files in `source`, a file or a folder, are relative."""
    return (source if source.is_dir() else source.parent).resolve()


def read_tree(source: Path, out: Path, given: Flags = NO_FLAGS) -> list[File]:
    """Read the file or folder `source`, skipping `out`, plus the headers that it includes from outside.

    Each C++ file gets its flags from the project's build files, followed by the user's flags `given`.
    """
    if not source.is_dir() and not source.is_file():
        raise ForgeError(f"{source} is not a file or a folder. Check the path.")
    root = root_of(source)
    paths = _walk(root, out.resolve()) if source.is_dir() else [root / source.name]
    if not paths:
        raise ForgeError(f"{source} holds no files. Give a CUDA file, or a folder with some.")
    tree = _Tree(root, paths)
    for path in paths:
        tree.add(path)
    tree.read_flags(given)
    # Sources come first, so that a header is searched for in the folders of the source that includes it.
    waiting = sorted(tree.files.values(), key=lambda file: not file.source.endswith(_SOURCES))
    while waiting:
        waiting += tree.resolve_includes(waiting.pop(0))
    return list(tree.files.values())


def _walk(root: Path, out: Path) -> list[Path]:
    found = []
    for path in sorted(root.iterdir()):
        if path.name not in _SKIPPED and path != out:
            found += _walk(path, out) if path.is_dir() and not path.is_symlink() else [path]
    return found


class _Tree:
    """The files read so far, and the search paths for resolving their includes."""

    def __init__(self, root: Path, paths: list[Path]) -> None:
        self.root, self.given = root, set(paths)
        self.files: dict[Path, File] = {}
        used = {part for path in paths for part in (path, *path.parents) if root in part.parents}
        self.taken = {path.relative_to(root).as_posix() for path in used}  # the names of files and folders
        self.search: dict[Path, list[Path]] = {}  # for each file, the folders of its -I
        self.own_dirs: set[Path] = set()  # -I folders that build files name by a relative path
        self.given_dirs: set[Path] = set()
        self.by_name = defaultdict(list)
        for path in paths:
            self.by_name[path.name].append(path)

    def add(self, path: Path) -> File:
        """Read the file at `path`, and choose an output name that no other file has."""
        source = Path(os.path.relpath(path, self.root)).as_posix()
        output = f"{OUTSIDE}/{source.replace('../', '')}" if source.startswith("../") else source
        file = self.files[path] = File(path, source, output)
        wanted = f"{output[:-3]}.hip" if output.endswith(".cu") and not path.is_dir() else output
        if wanted != source or path not in self.given:
            file.output = wanted
            while file.output in self.taken:
                stem, suffix = posixpath.splitext(file.output)
                file.output = f"{stem}_cu{suffix}"
                file.note = f"{wanted} is taken, so this file is {file.output}."
            self.taken.add(file.output)
        if path.is_symlink() and not path.is_file():
            file.link = Path(os.path.realpath(path))
            if not (file.link.is_dir() and file.link.is_relative_to(self.root)):
                file.note = (
                    "This link leads to nothing, or to a folder outside the input. It is kept as a link."
                )
        elif not path.is_file():
            file.note = "This is not a regular file, and is left out."
        else:
            _read(file)
        return file

    def read_flags(self, given: Flags) -> None:
        """Set the flags of each C++ file. Include folders under the root become relative to it."""
        files = self.files.values()
        scripts = {f.source: (f.kind, f.text) for f in files if f.text and f.kind and f.kind != "c++"}
        builds = BuildFlags(scripts)
        self.given_dirs = {Path(folder) for folder in given.include_dirs}
        cxx17 = any(re.search(r"\b(?:thrust|cub)\s*(?:::|/)", f.text or "") for f in files if f.kind == "c++")
        for file in (file for file in files if file.kind == "c++"):
            flags = Flags.merged([Flags(given.include_dirs), builds.of(file.source), given])
            real = [(folder, Path(os.path.realpath(self.root / folder))) for folder in flags.include_dirs]
            self.own_dirs |= {path for folder, path in real if not posixpath.isabs(folder)}
            self.search[file.path], folders = [], []
            for _, path in real:
                inside = path.is_relative_to(self.root)
                if path.is_dir() and (inside or not (path / "cuda_runtime.h").exists()):  # not CUDA's own
                    self.search[file.path].append(path)
                    folders.append(str(path.relative_to(self.root) if inside else path))
            standard = flags.standard if flags.standard in ("20", "23", *["11", "14"] * (not cxx17)) else None
            file.flags = Flags(tuple(f for f in folders if f not in _SYSTEM), flags.defines, standard)

    def resolve_includes(self, file: File) -> list[File]:
        """Resolve the includes of `file`, and return the headers that this adds to the tree."""
        added = []
        code = Code(file.text if file.text and file.kind == "c++" else "")
        for span, name in code.includes():
            quoted, spelt = code.text[span[1]] == '"', name.replace("\\", "/")
            folders, base = posixpath.split(spelt)
            beside = Path(os.path.realpath(file.path.parent / folders), base)  # never through a linked folder
            near = not posixpath.isabs(spelt) and os.path.isfile(beside)  # noqa: PTH113 - a name may be too long
            path = beside if near else self._search(file.path, spelt)
            if path is None or (path == file.path and not quoted):
                continue
            if path not in self.files:
                added.append(self.add(path))
            header = file.includes[name] = self.files[path]
            inherited = [*self.search.get(file.path, ()), *self.search.get(path, ())]
            self.search[path] = list(dict.fromkeys(inherited))
            if quoted and (near or header.output.startswith(OUTSIDE)):
                folder = posixpath.dirname(file.output) or "."
                same = posixpath.normpath(posixpath.join(folder, spelt)) == header.output
                file.spellings[name] = spelt if same else posixpath.relpath(header.output, folder)
            else:
                parts = header.output.split("/")
                depth = min(len(Path(spelt).parts), len(parts))
                file.spellings[name] = "/".join(parts[-depth:])
                file.folders.append("/".join(parts[:-depth]) or ".")
        return added

    def _search(self, includer: Path, name: str) -> Path | None:
        """Find the header `name` in the includer's -I folders, or else the nearest project file with that name."""
        for folder in self.search.get(includer, ()) if not posixpath.isabs(name) else ():
            path = Path(os.path.normpath(folder / name))
            if os.path.isfile(path):  # noqa: PTH113 - a name may be too long
                # Another project's header is ported only if the user named its folder and it holds CUDA.
                cuda = folder in self.given_dirs and _CUDA.search(path.read_bytes())
                return path if cuda or folder in self.own_dirs or path.is_relative_to(self.root) else None
        parts = Path(name).parts
        named = self.by_name[parts[-1] if parts else ""]
        matches = [p for p in named if p.parts[-len(parts) :] == parts and p.is_file() and p.suffix]
        return max(matches, key=lambda path: len(os.path.commonpath([path, includer])), default=None)


def _read(file: File) -> None:
    """Fill in the text, kind and encoding of `file`, or a note on why it is only copied."""
    with file.path.open("rb") as stream:
        head = stream.read(100).decode(errors="replace")
    if not (kind := kind_of(file.source, head)):
        if file.path.suffix in (".ipynb", ".ptx", ".cubin", ".fatbin", ".cuf"):
            file.note = f"No rule reads {file.path.suffix} files. It is copied as it is."
            file.unported = file.path.suffix != ".ipynb"
        return
    if file.path.stat().st_size > _LARGEST:
        file.note = (
            f"It is over {_LARGEST >> 20} MiB, so it is copied unported. Split it, or port it by hand."
        )
        file.unported = True
        return
    content = file.path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        # Bytes of any other encoding pass through as they are.
        text = content.decode("utf-16") if wide else content.decode(errors="surrogateescape")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        file.note = "It is not text, and is copied as it is."
        file.unported = file.path.suffix in (".cu", ".cuh")
        return
    file.text, file.kind = text, kind
    if wide and kind == "c++":
        file.note = "It was UTF-16, which hipcc does not read, and is now UTF-8."
    elif wide:
        file.encoding = "utf-16"
