"""Count the CUDA projects that link for an AMD GPU after `forge-lab migrate --build`, and after hipify-perl.

python benchmarks/real_projects.py FOLDER[:TARGET]... [--arch auto] [--keep DIR] [--only migrate|hipify-perl]

This executes the projects' build files. hipify-perl ports no build file, so none of its ports would build as it is.
For a fair comparison, its sources get our ported build files and two fixes that flags could supply: the macro that
HIP's headers need under g++, and the folder of hipblas.h.
"""

import argparse
import tempfile
from pathlib import Path

from forge_lab.migration import Build, migrate
from forge_lab.migration.draft import Draft
from forge_lab.migration.running.build import build
from forge_lab.migration.toolchain.compiler import Compiler
from forge_lab.migration.toolchain.hipify import hipify_perl
from forge_lab.migration.tree import read_tree
from forge_lab.settings import MigrateSettings

PLATFORM = "#ifndef __HIP_PLATFORM_AMD__\n#define __HIP_PLATFORM_AMD__\n#endif\n"


def with_migrate(folder: Path, target: str | None, out: Path, compiler: Compiler) -> list[Build]:
    return migrate(
        folder, out, compiler.arch, settings=MigrateSettings(build=True, build_target=target)
    ).builds


def with_hipify_perl(folder: Path, target: str | None, out: Path, compiler: Compiler) -> list[Build]:
    files = read_tree(folder, out)
    draft = Draft(files, folder.resolve(), compiler.arch, out.with_name(f"{out.name}_scratch"))
    sources = [file for file in files if draft.uses_gpu(file)]
    for file, text in zip(sources, hipify_perl([file.text for file in sources]), strict=True):
        text = text.replace("<hipblas.h>", "<hipblas/hipblas.h>").replace(
            '"hipblas.h"', "<hipblas/hipblas.h>"
        )
        draft.store({file.output: PLATFORM + text.removeprefix("\ufeff").replace('.cu"', '.hip"')})
    draft.write(out)
    return build(draft, out, compiler, target)[0]


def main() -> None:
    tools = {"migrate": with_migrate, "hipify-perl": with_hipify_perl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="+", metavar="FOLDER[:TARGET]")
    parser.add_argument("--arch", default="auto")
    parser.add_argument("--keep", type=Path, help="a new folder for the ports")
    parser.add_argument("--only", choices=tools)
    arguments = parser.parse_args()
    compiler = Compiler.find(arguments.arch)
    linked = {tool: 0 for tool in tools if arguments.only in (None, tool)}
    with tempfile.TemporaryDirectory() as scratch:
        for index, project in enumerate(arguments.projects):
            folder, _, target = project.partition(":")
            for tool in linked:
                out = (arguments.keep or Path(scratch)) / tool / f"{index}_{Path(folder).name}"
                builds = tools[tool](Path(folder), target or None, out, compiler)
                linked[tool] += all(one.outcome == "links" for one in builds)
                print(f"{project}, {tool}:", *builds, sep="\n", flush=True)
    for tool, count in linked.items():
        print(
            f"{tool}: {count} of {len(arguments.projects)} link for {compiler.arch} with {compiler.version}"
        )


if __name__ == "__main__":
    main()
