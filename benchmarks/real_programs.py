"""Count the real single-file CUDA programs that hipcc compiles after `forge-lab migrate`, and after hipify-perl.

python benchmarks/real_programs.py FOLDER... [--per_folder 12] [--arch auto] [--keep DIR]

A program is a .cu file with a kernel and a `main` that nvcc compiles, together with the headers that it includes
from its folder. Each folder contributes its first per_folder programs, ordered by the SHA-256 of their paths.
"""

import argparse
import hashlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from forge_lab.migration import migrate
from forge_lab.migration.rules.code import Code
from forge_lab.migration.toolchain import process
from forge_lab.migration.toolchain.compiler import Compiler
from forge_lab.migration.toolchain.hipify import hipify_perl
from forge_lab.migration.tree import File, read_tree

COLUMNS = ("programs", "hipify-perl", "migrate", "of which need review", "lack a library")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--per_folder", type=int, default=12)
    parser.add_argument("--arch", default="auto")
    parser.add_argument("--keep", type=Path, help="a new folder for the inputs and both ports")
    arguments = parser.parse_args()
    compiler = Compiler.find(arguments.arch)
    counts: dict[str, Counter[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for folder in arguments.folders:
            counts[folder.name] = Counter()
            work = (arguments.keep or Path(scratch)) / folder.name
            for program, place in islice(programs(folder, work), arguments.per_folder):
                counts[folder.name] += measure(program, place, compiler)
    counts["all"] = sum(counts.values(), Counter())
    print(f"\n{compiler.version}, {compiler.arch}\n| folder | {' | '.join(COLUMNS)} |")
    for name, count in counts.items():
        print(f"| {name} | {' | '.join(str(count[column]) for column in COLUMNS)} |")


def programs(folder: Path, work: Path) -> Iterator[tuple[File, Path]]:
    """Yield each qualifying program and its folder under `work`. It is copied with its headers into `cuda` there."""
    files = [file for file in read_tree(folder, work) if file.source.endswith(".cu") and file.text]
    for index, file in enumerate(sorted(files, key=lambda f: hashlib.sha256(f.source.encode()).digest())):
        code = Code(file.text)
        inside = not any(part.source.startswith("../") for part in file.closure())
        if not (inside and code.has(r"\b__global__\b") and code.has(r"\bmain\s*\(")):
            continue
        place = work / str(index)
        for part in file.closure():
            (place / "cuda" / part.source).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(part.path, place / "cuda" / part.source)
        flags = ["-std=c++17", "-arch=sm_80", *(f"-I{path}" for path in file.include_folders())]
        command = ["nvcc", *flags, "-c", f"./{file.source}", "-o", "../nvcc.o"]
        if process.run(command, place / "cuda", 600)[0] == 0:
            yield file, place
        else:
            shutil.rmtree(place)


def measure(program: File, place: Path, compiler: Compiler) -> Counter[str]:
    """Port and compile one program with both tools, and return its counts for `COLUMNS`."""
    shutil.copytree(place / "cuda", place / "hipify")
    parts = [part for part in program.closure() if part.text is not None]
    for part, text in zip(parts, hipify_perl([part.text for part in parts]), strict=True):
        (place / "hipify" / part.source).write_bytes(text.encode(errors="surrogateescape"))
    baseline = compiler.check_file(place / "hipify", program.source, program.include_folders()).compiled
    report = migrate(place / "cuda", place / "migrate", compiler.arch)
    ours = next(file for file in report.files if file.source == program.source)
    before, after = ([f.name for f in Code(text).functions if f.kernel] for text in (ours.before, ours.after))
    compiled = bool(ours.compiled) and before == after
    stop = (
        ""
        if compiled
        else next((str(d) for d in ours.diagnostics if d.severity != "review"), "lost a kernel")
    )
    print(
        f"{'compiles' if baseline else 'fails':<10}{ours.state:<14}{place.parent.name}/{program.source} {stop}",
        flush=True,
    )
    outcome = [
        True,
        bool(baseline),
        compiled,
        compiled and ours.state != "compiles",
        "is not installed" in stop,
    ]
    return Counter({column: int(value) for column, value in zip(COLUMNS, outcome, strict=True)})


if __name__ == "__main__":
    main()
