"""The commands and their flags. A job's flags come from its settings class."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from forge_lab import __version__
from forge_lab.cli import commands, migration
from forge_lab.errors import ForgeError, suggestion
from forge_lab.paths import user_path
from forge_lab.settings import (
    ChatSettings,
    ConvertSettings,
    DoctorSettings,
    EvalSettings,
    ExportSettings,
    GenerateSettings,
    LaunchSettings,
    MigrateSettings,
    PretrainSettings,
    QatSettings,
    ReadSettings,
    Settings,
    TuneSettings,
)
from forge_lab.settings.base import combine
from forge_lab.settings.notebook import Preset


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The result has the function to call in `command`, and validated `settings`."""
    arguments, unknown = _parser().parse_known_args(argv)
    if unknown:
        flag = next((word for word in unknown if word.startswith("-")), unknown[0]).split("=")[0]
        flags = [action.option_strings[0] for action in arguments.parser._actions if action.option_strings]
        raise ForgeError(f"{arguments.parser.prog} does not take {flag}. {suggestion(flag, flags)}")
    for name, kind in (("settings", arguments.settings_class), ("launch", LaunchSettings)):
        if kind:
            values = {key: value for key, value in vars(arguments).items() if key in kind.model_fields}
            setattr(arguments, name, kind(**values))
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
        function: Callable[..., Any], settings: type[Settings] | None = None
    ) -> argparse.ArgumentParser:
        about = function.__doc__
        # No abbreviations: a flag added later would change what they mean.
        added = group.add_parser(function.__name__, help=about, description=about, allow_abbrev=False)
        added.register("action", None, _Store)
        added.register("type", Path, user_path)
        added.set_defaults(command=function, parser=added, settings_class=settings)
        if settings:
            _add_settings(added, settings)
        return added

    doctor = command(commands.doctor, DoctorSettings)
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

    command(commands.init).add_argument("folder", type=Path, metavar="DIR")

    run = command(commands.run)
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

    listing = command(commands.runs)
    listing.add_argument(
        "folder", nargs="?", type=Path, metavar="FOLDER", help="(default: $FORGE_LAB_WORK_DIR or ./work)"
    )

    convert = command(commands.convert, ConvertSettings)
    convert.add_argument(
        "sources",
        nargs="+",
        metavar="SRC",
        help="a file, a folder, a data set's name, stdlib or stdlib_functions",
    )
    convert.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")

    inspect = command(commands.inspect, ReadSettings)
    inspect.add_argument("path", type=Path, metavar="PATH")
    inspect.add_argument("--rows", type=_count, default=3, metavar="N", help="documents to show (default: 3)")

    for trainer in (
        command(commands.pretrain, PretrainSettings),
        command(commands.qat, QatSettings),
        command(commands.tune, TuneSettings),
    ):
        _add_settings(trainer, LaunchSettings, "processes")

    export = command(commands.export, ExportSettings)
    export.add_argument("model", metavar="RUN_DIR", help="a run directory, a checkpoint, or a model's folder")
    export.add_argument("--out", required=True, type=Path, metavar="PATH", help="a new folder, or a new file")

    generate = command(commands.generate, GenerateSettings)
    scoring, chat = command(commands.eval, EvalSettings), command(commands.chat, ChatSettings)
    for loading in (generate, scoring, chat):
        loading.add_argument(
            "model",
            metavar="MODEL",
            help="a run directory, a checkpoint, an adapter, or a model's folder or name",
        )
    prompt = generate.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument(*_spellings("prompt_ids"), dest="prompt", type=_ids, metavar="1,2,3")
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

    migrate = command(migration.migrate, MigrateSettings)
    migration.add_arguments(migrate)

    for reporting in (doctor, listing, inspect, generate, scoring, migrate):
        reporting.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _add_settings(parser: argparse.ArgumentParser, settings: type[Settings], title: str = "settings") -> None:
    """Add a flag for each field of `settings`. Values stay text, and the settings class converts them."""
    group = parser.add_argument_group(title)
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


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write whole numbers such as 1,2,3, not {text!r}") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"write a whole number, 0 or more, not {text!r}")
    return int(text)
