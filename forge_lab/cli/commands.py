"""What each command does. Imports stand inside the functions, so that `--help` loads no torch."""

import json
from argparse import Namespace
from dataclasses import asdict

from forge_lab.errors import ForgeError


def doctor(arguments: Namespace) -> None:
    """Report the GPUs, what works on them, and how to fix what does not."""
    from forge_lab.hardware import examine

    report = examine(arguments.settings.kfd_nodes)
    print(json.dumps(report.to_json(), indent=2) if arguments.json else report.to_text())


def init(arguments: Namespace) -> None:
    """Copy the notebooks into a folder."""
    from forge_lab.launch.notebooks import copy_notebooks

    copied, kept = copy_notebooks(arguments.folder)
    print(*(f"wrote {path}" for path in copied), *(f"kept your {path}" for path in kept), sep="\n")


def run(arguments: Namespace) -> None:
    """Execute notebooks headlessly, with parameters."""
    from forge_lab.launch.batch import run_notebooks
    from forge_lab.launch.notebooks import read_parameter_file

    pairs = [pair for path in arguments.f for pair in read_parameter_file(path).items()] + arguments.p
    parameters = {name.replace("-", "_"): value for name, value in pairs}
    executed = list(run_notebooks(arguments.notebooks, parameters))
    print("\nExecuted notebooks:", *executed, sep="\n  ")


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


def export(arguments: Namespace) -> None:
    """Write a trained model for transformers or llama.cpp, and check what was written."""
    from forge_lab.recipes.export import export

    print(export(arguments.model, arguments.out, arguments.settings))


def generate(arguments: Namespace) -> None:
    """Continue a prompt with a trained model, or fill a hole in it."""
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
        raise ForgeError("A hole ends where the model closes it. Leave out stop or suffix.")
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
