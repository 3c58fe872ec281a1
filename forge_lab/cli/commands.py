"""What each command prints, and its exit status. The work is done by the function of the same name in api.py."""

import json
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from forge_lab import api
from forge_lab.comparison.tables import Listing
from forge_lab.errors import ForgeError
from forge_lab.scores import scores_table
from forge_lab.settings import AnswerSettings, NotebookSettings

if TYPE_CHECKING:
    from forge_lab.training import FitResult


def doctor(arguments: Namespace) -> int:
    from forge_lab import checkup, hardware

    settings = arguments.settings.checked_for(arguments.full, arguments.preset)
    if not arguments.full:
        machine = hardware.examine(settings.kfd_nodes)
        print(json.dumps(machine.to_json(), indent=2) if arguments.json else machine.to_text())
        return 0
    show = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    where = NotebookSettings(preset=arguments.preset)
    report, path = checkup.run_checkup(where, as_json=arguments.json, show=show)
    show(f"The report is in {path}. Attach it to a bug report.")
    if arguments.json:
        print(path.read_text(), end="")
    return int(checkup.has_failures(report))


def init(arguments: Namespace) -> None:
    copied, kept = api.init(arguments.folder)
    print(*(f"wrote {path}" for path in copied), *(f"kept your {path}" for path in kept), sep="\n")


def run(arguments: Namespace) -> None:
    from forge_lab.launch.notebooks import collect_parameters, read_parameter_file

    in_files = (pair for path in arguments.f for pair in read_parameter_file(path).items())
    parameters = collect_parameters(in_files) | collect_parameters(arguments.p)
    print("\nExecuted notebooks:", *api.run(*arguments.notebooks, **parameters), sep="\n  ")


def runs(arguments: Namespace) -> None:
    folder = arguments.folder or NotebookSettings().work_dir
    _print_listing(
        Listing.of(folder, group=arguments.group, sort=arguments.sort, out=arguments.out), arguments.json
    )


def sweep(arguments: Namespace) -> int:
    """Run a sweep, and print its table. The status is 1 if a run failed, and 130 if one was stopped."""
    vary: dict[str, list[str]] = {}
    for name, values in arguments.vary:
        vary.setdefault(name, []).extend(values)
    flags = {"run_dir": None} | arguments.flags
    api.sweep(arguments.job, vary=vary, **flags)
    _print_listing(listing := Listing.of(flags["run_dir"], group=True), arguments.json)
    states = set() if flags.get("detach") else {state for group in listing.rows for state in group["states"]}
    return 1 if states & {"failed", "dead"} else 128 + signal.SIGINT if "stopped" in states else 0


def plot(arguments: Namespace) -> None:
    api.plot(arguments.runs, x=arguments.x, y=arguments.y, out=arguments.out)
    print(f"The figure is in {arguments.out}")


def convert(arguments: Namespace) -> None:
    from forge_lab.recipes.inspect import describe, summary

    shards = api.convert(arguments.sources, out=arguments.out, **arguments.flags)
    print(f"Shards are in {shards.path}\n{describe(summary(shards))}")


def inspect(arguments: Namespace) -> None:
    from forge_lab.recipes.inspect import describe

    report = api.inspect(arguments.path, rows=arguments.rows, **arguments.flags)
    print(json.dumps(report) if arguments.json else describe(report))


def train(job: Callable[..., "FitResult | None"], arguments: Namespace) -> int:
    """Run `pretrain`, `qat` or `tune`. The status is 0 if it finished or went to the background, else 130."""
    result = job(**arguments.flags)
    if result is None and arguments.flags.get("detach"):
        return 0
    from forge_lab.hardware import processes

    if not processes.rank():
        print(result or "Stopped before the first step.")
    return 0 if result and result.state == "finished" else 128 + signal.SIGINT


def export(arguments: Namespace) -> None:
    print(api.export(arguments.model, out=arguments.out, **arguments.flags))


def generate(arguments: Namespace) -> None:
    """Print the prompt, and then the new text as it is written. For a data set, print where the answers are."""
    if arguments.dataset is not None or arguments.out or arguments.flags.keys() & AnswerSettings.model_fields:
        names = ("prompt", "dataset", "out", "suffix", "input", "stop", "trust_remote_code")
        given = {name: getattr(arguments, name) for name in names}
        answers = api.generate(arguments.model, **given, **arguments.flags)
        print(json.dumps(asdict(answers), default=str) if arguments.json else answers)
        return
    from forge_lab.kernels import cpu
    from forge_lab.launch.rank import as_rank
    from forge_lab.recipes.generate import MASK
    from forge_lab.recipes.llm import load

    prompt, suffix, settings = arguments.prompt, arguments.suffix, arguments.settings
    with as_rank(settings.device):  # under torchrun, the ranks share the model
        llm = load(arguments.model, device=settings.device, trust_remote_code=arguments.trust_remote_code)
        is_chat = settings.chat or arguments.input is not None
        before = prompt if isinstance(prompt, str) and not is_chat else ""
        if getattr(llm.model, "is_diffusion", False):  # its text begins at the first mask
            before = before.split(MASK)[0]

        def show(piece: str) -> None:
            nonlocal before  # it is printed only once the prompt has been accepted
            print(before, piece, sep="", end="", flush=True)
            before = ""

        options = {name: getattr(arguments, name) for name in ("suffix", "input", "stop")}
        with cpu.only_if_repaid(
            settings.gen_length * sum(weight.numel() for weight in llm.model.parameters())
        ):
            on_text = None if arguments.json else show
            result = llm.complete(prompt, on_text=on_text, **options, **arguments.flags)
        if arguments.json:
            print(json.dumps({name: value for name, value in asdict(result).items() if value is not None}))
        elif result.text is None:
            print(*result.tokens, sep=",")
        else:
            show(f"{suffix or ''}\n")


def eval(arguments: Namespace) -> None:
    evaluation = api.eval(arguments.model, **arguments.flags)
    if arguments.json:
        print(json.dumps(asdict(evaluation), indent=2))
        return
    _print_table(*scores_table(evaluation.scores))
    for note in evaluation.notes:
        print(note)


def chat(arguments: Namespace) -> None:
    """Read messages from the terminal or a pipe, and stream each answer."""
    interactive = sys.stdin.isatty()
    conversation = api.chat(arguments.model, trust_remote_code=arguments.trust_remote_code, **arguments.flags)
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and history)
        print("/reset starts again, and /exit or Ctrl-D leaves. Ctrl-C stops an answer. \\ continues a line.")
    while (message := _read_message(interactive)) not in (None, "/exit"):
        if message == "/reset":
            conversation.reset()
        elif message and message.strip():
            try:
                conversation.send(message, lambda text: print(text, end="", flush=True))
                notice = conversation.notice
            except (KeyboardInterrupt, ForgeError) as error:
                if not interactive:
                    raise
                notice = str(error) or "Stopped. The model will not see this exchange."
            print(flush=True)
            if notice:
                print(f"[{notice}]", file=sys.stderr)


def migrate(arguments: Namespace) -> int:
    settings = arguments.settings
    lists = {
        "include_dirs": [*arguments.I, *settings.include_dirs],
        "defines": [*settings.defines, *arguments.D],
    }
    report = api.migrate(arguments.source, out=arguments.out, **arguments.flags | lists)
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report)
    return 0 if report.succeeded(settings.strict) else 1


def _read_message(interactive: bool) -> str | None:
    """Read a line, and further lines while one ends in a backslash. None at the end of the input."""
    lines: list[str] = []
    try:
        while (line := input(("… " if lines else "> ") if interactive else "").rstrip("\r")).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) or None
    except UnicodeDecodeError as error:
        raise ForgeError(
            f"The input is not {error.encoding} text. Convert it, for example with iconv."
        ) from None
    return "\n".join([*lines, line])


def _print_listing(listing: Listing, as_json: bool) -> None:
    if as_json:
        print(json.dumps(listing.rows, indent=2))
    elif listing.rows:
        _print_table(*listing.table())
        for note in listing.notes():
            print(note if note.isprintable() else repr(note))
    else:
        print(f"{listing.folder} holds no run.")


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print aligned columns. A cell with a newline or a terminal's escape code is shown as its repr."""
    lines = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
