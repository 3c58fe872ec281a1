"""`load`, and the `LLM` that it returns: a model of any kind with its tokenizer, to sample, chat with and score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from forge_lab import hardware
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding import Generation
from forge_lab.errors import ForgeError
from forge_lab.models import as_model
from forge_lab.models.files import ModelFiles
from forge_lab.models.interface import Builder, WrappedModel
from forge_lab.recipes.chat import Chat
from forge_lab.recipes.generate import MASK, complete, prompt_ids
from forge_lab.recipes.infill import fim_settings_of, infill
from forge_lab.recipes.loading import find_model, load_model, run_behind
from forge_lab.runs import Run, find_run
from forge_lab.settings import ChatSettings, EvalSettings, GenerateSettings
from forge_lab.settings.base import takes_flags

if TYPE_CHECKING:
    from forge_lab.recipes.evaluate import Evaluation


@dataclass(repr=False)
class LLM:
    """A model and its tokenizer, as `load` returns them.

    Attributes:
        model: The `nn.Module`, from ids to logits. One that is not our `Transformer` is inside it, as `network`.
        tokenizer: None if the model has none. Prompts must then be ids.
        files: What it was read from. None for a model that was given in memory.
    """

    model: Any
    tokenizer: Tokenizer | None = None
    files: ModelFiles | None = None

    @property
    def folder(self) -> Path | None:
        """The checkpoint or other folder that it was read from."""
        return self.files.folder if self.files else None

    @property
    def run(self) -> Run | None:
        """The run of which `folder` is a checkpoint or an export, if it is one."""
        return run_behind(self.folder) if self.folder else None

    def __repr__(self) -> str:
        model, weights = self.model, list(self.model.parameters())
        facts = [
            type(getattr(model, "unwrapped", getattr(model, "network", model))).__name__,
            *["diffusion"] * model.is_diffusion,
            f"{sum(weight.numel() for weight in weights):,} parameters on {model.device}",
            *["no tokenizer"] * (self.tokenizer is None),
            f"from {self.files.name if self.files else 'memory'}",
        ]
        return f"<LLM: {', '.join(facts)}>"

    @takes_flags(GenerateSettings)
    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        suffix: str | None = None,
        input: str | None = None,
        stop: str | Sequence[str] = (),
        on_text: Callable[[str], Any] | None = None,
        **flags: Any,
    ) -> Generation:
        """Continue a text or a list of ids. The result's `text` is the new part, without an end token.

        A diffusion model also fills each `<|mask|>` of the prompt, and `text` then begins at the first of them.

        Args:
            prompt: The text or ids to continue.
            suffix: If given, a model that was trained with FIM writes what lies between the prompt and this text.
            input: If given, the prompt is an instruction about this text, and both are formatted as in tuning.
            stop: A string, or several. The text ends before the first that it holds.
            on_text: Called with each new piece of the text.
        """
        model, tokenizer, settings = self.model, self.tokenizer, GenerateSettings(**flags)
        _move(model, settings.device)
        if suffix is None:
            return complete(model, tokenizer, prompt, settings, input=input, stop=stop, on_text=on_text)
        if stop:
            raise ForgeError("With suffix, the model decides where its text ends. Leave out stop or suffix.")
        chat = settings.chat or input is not None
        if not (tokenizer and isinstance(prompt, str)) or model.is_diffusion or chat:
            raise ForgeError(
                "suffix needs a text prompt, a next-token model with a tokenizer, and no chat. "
                f"For a diffusion model, write {MASK} in the prompt."
            )
        result = infill(model, tokenizer, prompt, suffix, settings, fim_settings_of(self.folder))
        if on_text and result.text:
            on_text(result.text)
        return result

    def prompt_ids(self, prompt: str, *, chat: bool = False) -> list[int]:
        """Return the ids that `complete` gives the model for this text."""
        return prompt_ids(self.model, self.tokenizer, prompt, chat=chat)

    @takes_flags(ChatSettings)
    def chat(self, **flags: Any) -> Chat:
        """Begin a conversation. Its `send(message)` returns each answer."""
        settings = ChatSettings(**flags)
        _move(self.model, settings.device)
        return Chat(self.model, self.tokenizer, settings)

    @takes_flags(EvalSettings)
    def score(self, **flags: Any) -> Evaluation:
        """Score the model as it is in memory. It may have been changed, so no scores are stored with its run.

        Without `data_dir`, `tasks` or `code`, a run's model is scored on what that run held out.
        """
        from forge_lab.recipes.evaluate import evaluate  # it imports the recipes that train

        return evaluate(self, EvalSettings(**flags))


def load(
    source: str | Path | ModelFiles | nn.Module | LLM,
    *,
    build: Builder | None = None,
    tokenizer: Tokenizer | str | Path | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> LLM:
    """Load a model for inference: dense, ternary, diffusion, adapted, or your own.

    Args:
        source: A run's directory or name, a checkpoint, a model's or an adapter's folder, a name on the Hub, or a
            model in memory.
        build: For a model of your own, the function that built it for training.
        tokenizer: Used in place of the model's own: a `Tokenizer`, or shards, a run or a name that has one.
        device: `auto`, `cpu` or a GPU such as `cuda:1`. With `auto`, a model in memory stays where it is.
        trust_remote_code: Run the Python code that comes with the model.
    """
    if isinstance(source, LLM | nn.Module):
        if build:
            raise ForgeError("build is for a stored model, and this one is in memory. Leave it out.")
        llm = source if isinstance(source, LLM) else LLM(as_model(source))
        _move(llm.model, device)
    else:
        files = source if isinstance(source, ModelFiles) else find_model(source)
        llm = LLM(*load_model(files, device, build=build, trust_remote_code=trust_remote_code), files)
    if isinstance(tokenizer, str | Path):
        is_run = find_run(tokenizer) or Run(tokenizer).record_path.is_file()
        folder = find_model(tokenizer).folder if is_run else tokenizer
        tokenizer = Tokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if not isinstance(tokenizer, Tokenizer | None):
        raise ForgeError(f"tokenizer cannot be a {type(tokenizer).__name__}. Give its folder or its name.")
    llm = replace(llm, tokenizer=tokenizer) if tokenizer else llm
    if type(llm.model) is WrappedModel and llm.tokenizer and not llm.model.end_ids:
        llm.model.end_ids = [llm.tokenizer.eos_id]  # a plain module has no config that would name it
    return llm


def _move(model: nn.Module, device: str) -> None:
    if device != "auto" and (target := hardware.pick_device(device)) != next(model.parameters()).device:
        model.to(target)
