"""The commands and their flags. A job's flags come from its settings class."""

import argparse
import csv
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from forge_lab import __version__, api
from forge_lab.cli import commands
from forge_lab.errors import ForgeError, suggestion
from forge_lab.paths import user_path
from forge_lab.settings import LaunchSettings, Settings
from forge_lab.settings.base import combine
from forge_lab.settings.notebook import Preset


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The result has the function to call in `command`.

    The flags that come from settings classes are validated. They are in `flags` by name, and the job's own are also
    in `settings`.
    """
    arguments, unknown = _parser().parse_known_args(argv)
    if unknown:
        flag = next((word for word in unknown if word.startswith("-")), unknown[0]).split("=")[0]
        flags = [action.option_strings[0] for action in arguments.parser._actions if action.option_strings]
        raise ForgeError(f"{arguments.parser.prog} does not take {flag}. {suggestion(flag, flags)}")
    given = [
        kind(**{name: value for name, value in vars(arguments).items() if name in kind.model_fields})
        for kind in arguments.kinds
    ]
    arguments.settings = given[0] if given else None
    arguments.flags = {name: value for settings in given for name, value in settings.given().items()}
    return arguments


class _Store(argparse.Action):
    """Stores a flag's value. Unlike argparse's own action, it never drops an earlier one."""

    def __call__(self, _parser: object, namespace: argparse.Namespace, value: Any, *_: Any) -> None:
        given, value = vars(namespace).setdefault("given", {}), self.const if self.nargs == 0 else value
        given[self.dest] = combine(self.dest, given.get(self.dest, value), value)
        setattr(namespace, self.dest, given[self.dest])


def _parser() -> argparse.ArgumentParser:
    """Build the parser, with a subcommand for each command function."""
    parser = argparse.ArgumentParser(
        prog="forge-lab", description="Language-model research on AMD GPUs and others."
    )
    parser.add_argument("--version", action="version", version=__version__)
    group = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        function: Any, show: Callable[..., int | None], name: str = "", under: Any = group
    ) -> argparse.ArgumentParser:
        """Add the command for a function of api.py. `show` calls that function, and prints its result."""
        about, kinds = function.__doc__.splitlines()[0], getattr(function, "settings_classes", ())
        # No abbreviations: a flag added later would change what they mean.
        added = under.add_parser(name or function.__name__, help=about, description=about, allow_abbrev=False)
        added.register("action", None, _Store)
        added.register("type", Path, user_path)
        added.set_defaults(command=show, parser=added, kinds=kinds)
        for kind in kinds:
            _add_settings(added, kind)
        return added

    doctor = command(api.doctor, commands.doctor)
    doctor.add_argument(
        "--full",
        action="store_true",
        help="also run each job and the benchmark, for up to ten minutes, into a report",
    )
    doctor.add_argument(
        "--preset",
        default="auto",
        choices=get_args(Preset),
        help="the size of those jobs (default: what fits)",
    )

    command(api.init, commands.init).add_argument("folder", type=Path, metavar="DIR")

    run = command(api.run, commands.run)
    run.add_argument("notebooks", nargs="+", metavar="NOTEBOOK", help="a path, a number such as 04, or all")
    run.add_argument(
        "-p",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="a parameter; overrides FILE",
    )
    run.add_argument("-f", action="append", default=[], type=Path, metavar="FILE", help="parameters in YAML")

    listing = command(api.list_runs, commands.runs, "runs")
    listing.add_argument(
        "folder", nargs="?", type=Path, metavar="FOLDER", help="(default: $FORGE_LAB_WORK_DIR or ./work)"
    )

    listing.add_argument("--group", action="store_true", help="join runs that differ only in their seed")
    listing.add_argument(
        "--sort", nargs="?", const="val_loss", metavar="NAME", help="by val_loss, a score or a setting"
    )
    listing.add_argument("--out", type=Path, metavar="FILE", help="also save the table, as .csv, .md or .tex")

    plot = command(api.plot, commands.plot)
    plot.add_argument("runs", type=Path, metavar="FOLDER")
    plot.add_argument("--out", required=True, type=Path, metavar="FILE", help="a .pdf, .png or .svg")
    plot.add_argument(
        "--x",
        default="step",
        metavar="NAME",
        help="step (the default), tokens or time; a setting's name, or `setting` for the first that differs; compute",
    )
    plot.add_argument(
        "--y", default="val_loss", metavar="NAME", help="a number in the log (default: val_loss)"
    )

    convert = command(api.convert, commands.convert)
    convert.add_argument(
        "sources",
        nargs="+",
        metavar="SRC",
        help="a file, a folder, a data set's name, stdlib or stdlib_functions",
    )
    convert.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")

    inspect = command(api.inspect, commands.inspect)
    inspect.add_argument("path", type=Path, metavar="PATH")
    inspect.add_argument("--rows", type=_count, default=3, metavar="N", help="documents to show (default: 3)")

    jobs, sweeps = (api.pretrain, api.qat, api.tune), []
    for job in jobs:
        command(job, partial(commands.train, job))
    swept = command(api.sweep, print).add_subparsers(required=True, dest="job", metavar="JOB")
    for job in jobs:
        sweeps.append(command(job, commands.sweep, under=swept))
        sweeps[-1].add_argument(
            "--vary",
            required=True,
            action="append",
            type=_varied,
            metavar="NAME=A,B",
            help='values of a setting; may be repeated. Put one that has commas in "double quotes"',
        )

    export = command(api.export, commands.export)
    export.add_argument("model", metavar="RUN_DIR", help="a run directory, a checkpoint, or a model's folder")
    export.add_argument("--out", required=True, type=Path, metavar="PATH", help="a new folder, or a new file")

    generate = command(api.generate, commands.generate)
    scoring, chat = command(api.eval, commands.eval), command(api.chat, commands.chat)
    for loading in (generate, scoring, chat):
        loading.add_argument(
            "model",
            metavar="MODEL",
            help="a run directory, a checkpoint, an adapter, or a model's folder or name",
        )
    prompt = generate.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument(*_spellings("prompt_ids"), dest="prompt", type=_ids, metavar="1,2,3")
    prompt.add_argument(
        "--dataset",
        metavar="FILE",
        help="answer each row's prompt; a tuned model then gets chat, and a gen_length of 512, by default",
    )
    generate.add_argument(
        "--out", type=Path, metavar="FILE", help="with dataset: a .jsonl file, new or interrupted"
    )
    generate.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="stop before this text; may be repeated"
    )
    generate.add_argument(
        "--suffix", metavar="TEXT", help="infill: write what belongs between the prompt and this"
    )
    generate.add_argument(
        "--input", metavar="TEXT", help="the input that the prompt, an instruction, refers to; implies --chat"
    )
    for loading in (generate, chat):  # for eval, it is one of the settings
        loading.add_argument(
            *_spellings("trust_remote_code"), action="store_true", help="run the model's own Python code"
        )

    migrate = command(api.migrate, commands.migrate)
    migrate.add_argument(
        "source", type=Path, metavar="SRC", help="a file, or a folder with all that is under it"
    )
    migrate.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    migrate.add_argument(
        "-I", action="append", default=[], metavar="DIR", help="a folder to search for headers"
    )
    migrate.add_argument(
        "-D", action="append", default=[], metavar="NAME[=VALUE]", help="a macro for the checks"
    )
    # In a notebook `run` and `model` mean other things, so these settings have longer names.
    unset = argparse.SUPPRESS
    migrate.add_argument(
        "--run", dest="run_programs", nargs=0, const="true", default=unset, help="short for --run_programs"
    )
    migrate.add_argument(
        "--model", dest="endpoint_model", default=unset, metavar="NAME", help="short for --endpoint_model"
    )

    for reporting in (doctor, listing, inspect, generate, scoring, migrate, *sweeps):
        reporting.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _add_settings(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    """Add a flag for each field of `settings`. Values stay text, and the settings class converts them."""
    group = parser.add_argument_group("processes" if settings is LaunchSettings else "settings")
    for name, field in settings.model_fields.items():
        switch = bool in (field.annotation, *get_args(field.annotation))
        options: dict[str, Any] = {"nargs": "?", "const": "true"} if switch else {}
        group.add_argument(
            *_spellings(name),
            default=argparse.SUPPRESS,
            metavar="true|false" if switch else "X",
            help=f"{field.description} (default: {str(field.default).lower()})".replace("%", "%%"),
            **options,
        )


def _spellings(name: str) -> list[str]:
    """Return a setting's flag with underscores, and with hyphens if that differs."""
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def _varied(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition("=")
    try:
        [values] = csv.reader([listed], skipinitialspace=True, strict=True)
    except csv.Error:
        values = []
    if not (values and all(values)):
        raise argparse.ArgumentTypeError(f"write a setting and its values, such as seed=0,1,2, not {text!r}")
    return name.strip().replace("-", "_"), values


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write whole numbers such as 1,2,3, not {text!r}") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"write a whole number, 0 or more, not {text!r}")
    return int(text)
