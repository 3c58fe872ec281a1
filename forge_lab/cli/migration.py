"""The command that ports code. Imports stand inside the function, so that `--help` loads no torch."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `migrate` that do not come from its settings."""
    parser.add_argument(
        "source", type=Path, metavar="SRC", help="a file, or a folder with all that is under it"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")


def migrate(arguments: Namespace) -> int:
    """Port a CUDA file or tree to ROCm, and check it with hipcc."""
    from forge_lab.recipes.migrate import migrate

    report = migrate(arguments.source, arguments.out, arguments.settings)
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report)
    return int(any(file.state == "failed" for file in report.files))
