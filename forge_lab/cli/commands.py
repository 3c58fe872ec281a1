"""What each command does. Heavy imports are inside the functions, so that `--help` and `runs` load no torch.

A command function's docstring is its line in `--help`.
"""

import json
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from forge_lab.errors import ForgeError
from forge_lab.run_list import list_runs, runs_table
from forge_lab.scores import scores_table
from forge_lab.settings import LaunchSettings, NotebookSettings

if TYPE_CHECKING:
    from forge_lab.training import FitResult


def doctor(arguments: Namespace) -> int:
    """Report the GPUs, what works on them, and how to fix what does not."""
    from forge_lab.hardware import examine

    if arguments.full:
        return _checkup(arguments)
    if arguments.preset != "auto":
        raise ForgeError("preset sizes the jobs of --full. Add that, or leave preset out.")
    report = examine(arguments.settings.kfd_nodes)
    print(json.dumps(report.to_json(), indent=2) if arguments.json else report.to_text())
    return 0


def init(arguments: Namespace) -> None:
    """Copy the notebooks into a folder."""
    from forge_lab.launch.notebooks import copy_notebooks

    copied, kept = copy_notebooks(arguments.folder)
    print(*(f"wrote {path}" for path in copied), *(f"kept your {path}" for path in kept), sep="\n")


def run(arguments: Namespace) -> None:
    """Execute notebooks headlessly, with parameters."""
    from forge_lab.launch.batch import run_notebooks
    from forge_lab.launch.notebooks import collect_parameters, read_parameter_file

    in_files = (pair for path in arguments.f for pair in read_parameter_file(path).items())
    parameters = collect_parameters(in_files) | collect_parameters(arguments.p)
    executed = list(run_notebooks(arguments.notebooks, parameters))
    print("\nExecuted notebooks:", *executed, sep="\n  ")


def runs(arguments: Namespace) -> None:
    """List the runs under a folder, with the settings in which they differ."""
    folder = arguments.folder or NotebookSettings().work_dir
    entries = list_runs(folder)
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    if not entries:
        print(f"{folder.resolve()} holds no run.")
        return
    _print_table(*runs_table(entries, folder))


def convert(arguments: Namespace) -> None:
    """Turn text, instruction data or other shards into token shards."""
    from forge_lab.recipes.convert import convert
    from forge_lab.recipes.inspect import describe, summary

    shards = convert(arguments.sources, arguments.out, arguments.settings)
    print(f"Shards are in {shards.path}\n{describe(summary(shards))}")


def inspect(arguments: Namespace) -> None:
    """Check shards or text, and show what they hold."""
    from forge_lab.recipes.inspect import describe, inspect

    report = inspect(arguments.path, arguments.rows, arguments.settings)
    print(json.dumps(report) if arguments.json else describe(report))


def pretrain(arguments: Namespace) -> int:
    """Pretrain a small language model on shards."""
    from forge_lab.recipes.pretrain import pretrain

    return _train(pretrain, arguments.settings, arguments.launch)


def qat(arguments: Namespace) -> int:
    """Train a ternary model: on text (stage 1), then on instructions (stage 2)."""
    from forge_lab.recipes.qat import qat, resolve

    settings = arguments.settings
    if settings.stage == 2 and not arguments.launch.in_process:
        settings = resolve(settings)  # stage 2's folder may be inside run_dir
    return _train(qat, settings, arguments.launch)


def tune(arguments: Namespace) -> int:
    """Tune a LoRA adapter on instructions, by default for CUDA-to-ROCm migration."""
    from forge_lab.recipes.tune import tune

    return _train(tune, arguments.settings, arguments.launch)


def export(arguments: Namespace) -> None:
    """Write a trained model for transformers or llama.cpp, and check what was written."""
    from forge_lab.recipes.export import export

    print(export(arguments.model, arguments.out, arguments.settings))


def generate(arguments: Namespace) -> None:
    """Continue a prompt with a trained model, or fill in text between it and a suffix."""
    from forge_lab.models import Transformer
    from forge_lab.recipes.generate import MASK, complete, load_model
    from forge_lab.recipes.infill import fim_settings_of, infill

    prompt, suffix, settings = arguments.prompt, arguments.suffix, arguments.settings
    model, tokenizer = load_model(
        arguments.model, settings.device, trust_remote_code=arguments.trust_remote_code
    )
    chat = settings.chat or arguments.input is not None
    diffusion = isinstance(model, Transformer) and model.config.bidirectional
    before = prompt if isinstance(prompt, str) and not chat else ""
    unprinted = [before.split(MASK)[0] if diffusion else before]  # printed only once the prompt is accepted

    def show(piece: str) -> None:
        print(unprinted.pop() if unprinted else "", piece, sep="", end="", flush=True)

    if suffix is None:
        options = {"input": arguments.input, "stop": arguments.stop}
        result = complete(
            model, tokenizer, prompt, settings, **options, on_text=None if arguments.json else show
        )
    elif arguments.stop:
        raise ForgeError("With suffix, the model decides where its text ends. Leave out stop or suffix.")
    elif not isinstance(model, Transformer):
        raise ForgeError(
            "suffix does not work with an adapter, or a model that runs through transformers. Leave it out."
        )
    elif tokenizer and isinstance(prompt, str) and not (diffusion or chat):
        result = infill(model, tokenizer, prompt, suffix, settings, fim_settings_of(arguments.model))
    else:
        raise ForgeError(
            "suffix needs a text prompt, a next-token model with a tokenizer, and no chat. "
            f"For a diffusion model, write {MASK} in the prompt."
        )
    if arguments.json:
        print(json.dumps({name: value for name, value in asdict(result).items() if value is not None}))
    elif result.text is None:
        print(*result.tokens, sep=",")
    else:
        show("\n" if suffix is None else f"{result.text}{suffix}\n")


def eval(arguments: Namespace) -> None:
    """Score a model on shards, on code, or on tasks of lm-evaluation-harness."""
    from forge_lab.recipes.evaluate import evaluate

    evaluation = evaluate(arguments.model, arguments.settings)
    if arguments.json:
        print(json.dumps(asdict(evaluation), indent=2))
        return
    _print_table(*scores_table(evaluation.scores))
    for note in evaluation.notes:
        print(note)


def chat(arguments: Namespace) -> None:
    """Hold a conversation with a model in the terminal."""
    from forge_lab.recipes.chat import Chat
    from forge_lab.recipes.loading import load_model

    settings, interactive = arguments.settings, sys.stdin.isatty()
    loaded = load_model(arguments.model, settings.device, trust_remote_code=arguments.trust_remote_code)
    conversation = Chat(*loaded, settings)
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


def _checkup(arguments: Namespace) -> int:
    """Run `doctor --full`, and return the exit status: 1 if a part failed."""
    from forge_lab.checkup import has_failures, run_checkup

    if arguments.settings.kfd_nodes:
        raise ForgeError("--full runs jobs on this machine, and kfd_nodes describes another. Leave one out.")
    show = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    report, path = run_checkup(NotebookSettings(preset=arguments.preset), as_json=arguments.json, show=show)
    show(f"The report is in {path}. Attach it to a bug report.")
    if arguments.json:
        print(path.read_text(), end="")
    return int(has_failures(report))


def _train(job: Callable[[Any], "FitResult"], settings: Any, how: LaunchSettings) -> int:
    """Run `job` here or in fresh processes, as `how` says, and return the exit status."""
    from forge_lab.launch.rank import as_rank
    from forge_lab.launch.trainers import launch
    from forge_lab.runs import Run

    if how.in_process:
        with as_rank(settings.device):
            return _report(job(settings))
    result, run = launch(job, settings, how), Run(settings.run_dir)
    if result or not how.detach:
        return _report(result)
    print(f"Training in the background, in {run.path}. It prints to {run.output_path.name} there.")
    print(f"To save and stop, create the file {run.stop_path}.")
    return 0


def _report(result: "FitResult | None") -> int:
    """Print the result, and return the exit status: 0 if the run finished, 130 if it was stopped."""
    print(result or "Stopped before the first step.")
    return 0 if result and result.state == "finished" else 128 + signal.SIGINT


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


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print aligned columns. A cell with a newline or a terminal's escape code is shown as its repr."""
    lines = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
