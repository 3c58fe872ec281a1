"""The `migrate` command. The migrator is imported only when it runs, so that `--help` stays fast."""

import json
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `migrate` that do not come from its settings."""
    parser.add_argument(
        "source", type=Path, metavar="SRC", help="a file, or a folder with all that is under it"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "-I", action="append", default=[], metavar="DIR", help="a folder to search for headers"
    )
    parser.add_argument(
        "-D", action="append", default=[], metavar="NAME[=VALUE]", help="a macro for the checks"
    )
    # In a notebook `run` and `model` mean other things, so these settings have longer names.
    parser.add_argument(
        "--run", dest="run_programs", nargs=0, const="true", default=SUPPRESS, help="short for --run_programs"
    )
    parser.add_argument(
        "--model", dest="endpoint_model", default=SUPPRESS, metavar="NAME", help="short for --endpoint_model"
    )


def migrate(arguments: Namespace) -> int:
    """Port a CUDA file or tree to ROCm, and check it with hipcc."""
    from forge_lab.recipes.migrate import migrate

    settings = arguments.settings
    settings = settings.replace(
        include_dirs=[*arguments.I, *settings.include_dirs], defines=[*settings.defines, *arguments.D]
    )
    report = migrate(arguments.source, arguments.out, settings)
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report)
    return 0 if report.succeeded(settings.strict) else 1
