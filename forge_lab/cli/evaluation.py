"""The commands that score a model and chat with it."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict

from forge_lab.errors import ForgeError
from forge_lab.scores import scores_table


def add_arguments(scoring: ArgumentParser, chatting: ArgumentParser) -> None:
    for parser in (scoring, chatting):
        parser.add_argument(
            "model",
            metavar="MODEL",
            help="a run directory, a checkpoint, an adapter, or a model's folder or name",
        )
    scoring.add_argument("--json", action="store_true", help="print JSON")
    chatting.add_argument(
        "--trust_remote_code",
        "--trust-remote-code",
        action="store_true",
        help="run the model's own Python code",
    )


def eval(arguments: Namespace) -> None:
    """Score a model on shards, on code, or on tasks of lm-evaluation-harness."""
    from forge_lab.recipes.evaluate import evaluate

    evaluation = evaluate(arguments.model, arguments.settings)
    if arguments.json:
        print(json.dumps(asdict(evaluation), indent=2))
        return
    header, rows = scores_table(evaluation.scores)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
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
