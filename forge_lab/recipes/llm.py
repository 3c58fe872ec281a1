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
from forge_lab.models import Transformer
from forge_lab.recipes.chat import Chat
from forge_lab.recipes.generate import MASK, complete
from forge_lab.recipes.infill import fim_settings_of, infill
from forge_lab.recipes.loading import find_model, load_model, run_holding
from forge_lab.runs import Run, find_run
from forge_lab.settings import ChatSettings, EvalSettings, GenerateSettings

if TYPE_CHECKING:
    from forge_lab.recipes.evaluate import Evaluation


@dataclass(repr=False)
class LLM:
    """A model and its tokenizer, as `load` returns them.

    Attributes:
        model: The `nn.Module`, from ids to logits.
        tokenizer: None if the model has none. Prompts must then be ids.
        folder: The checkpoint or other folder that it was read from. None for a model that was given in memory.
    """

    model: Any
    tokenizer: Tokenizer | None = None
    folder: Path | None = None

    @property
    def run(self) -> Run | None:
        """The run of which `folder` is a checkpoint, if it is one."""
        return run_holding(self.folder) if self.folder else None

    def __repr__(self) -> str:
        count = sum(weight.numel() for weight in self.model.parameters())
        return f"<LLM: {type(self.model).__name__}, {count:,} parameters, from {self.folder or 'memory'}>"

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
            **flags: The fields of `GenerateSettings`, such as `gen_length`, `temperature`, `seed` and `chat`.
        """
        model, tokenizer, settings = self.model, self.tokenizer, GenerateSettings(**flags)
        if suffix is None:
            return complete(model, tokenizer, prompt, settings, input=input, stop=stop, on_text=on_text)
        if stop:
            raise ForgeError("With suffix, the model decides where its text ends. Leave out stop or suffix.")
        if not isinstance(model, Transformer):
            raise ForgeError(
                "suffix does not work with an adapter, or a model that runs through transformers. Leave it out."
            )
        chat = settings.chat or input is not None
        if not (tokenizer and isinstance(prompt, str)) or model.config.bidirectional or chat:
            raise ForgeError(
                "suffix needs a text prompt, a next-token model with a tokenizer, and no chat. "
                f"For a diffusion model, write {MASK} in the prompt."
            )
        fim = fim_settings_of(self.folder) if self.folder else None
        result = infill(model, tokenizer, prompt, suffix, settings, fim)
        if on_text and result.text:
            on_text(result.text)
        return result

    def chat(self, **flags: Any) -> Chat:
        """Begin a conversation. `flags` are the fields of `ChatSettings`, such as `system` and `temperature`."""
        return Chat(self.model, self.tokenizer, ChatSettings(**flags))

    def score(self, **flags: Any) -> Evaluation:
        """Score the model as it is in memory. It may have been changed, so no scores are stored with its run.

        Args:
            **flags: The fields of `EvalSettings`. Without `data_dir`, `tasks` or `code`, a run's model is scored on
                what that run held out.
        """
        from forge_lab.recipes.evaluate import evaluate  # it imports the recipes that train

        return evaluate(self, EvalSettings(**flags))


def load(
    source: str | Path | nn.Module | LLM,
    *,
    build: Callable[..., nn.Module] | None = None,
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
        llm = source if isinstance(source, LLM) else LLM(source)
        if device != "auto":
            llm.model.to(hardware.pick_device(device))
    else:
        folder = find_model(source).folder
        # A run that is still training may write a newer checkpoint meanwhile.
        source = folder if run_holding(folder) else source
        llm = LLM(*load_model(source, device, trust_remote_code=trust_remote_code), folder)
    if isinstance(tokenizer, str | Path):
        name = find_model(tokenizer).folder if find_run(tokenizer) else tokenizer
        tokenizer = Tokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    return replace(llm, tokenizer=tokenizer) if tokenizer else llm
