"""Generate text from a trained model: `forge-lab generate`, and answers to instructions."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab import decoding, hardware
from forge_lab.data.conversations.chat import Layout
from forge_lab.data.fim import Sentinels
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.models import LanguageModel, as_model
from forge_lab.models.causal import ROTARY_CONTEXT
from forge_lab.models.families import OWN_TYPE
from forge_lab.models.lora import LoraModel
from forge_lab.recipes.loading import find_model, load_causal, load_model, own_config
from forge_lab.settings.generate import DrawSettings

__all__ = ["MASK", "Answerer", "answerer", "complete", "load_model", "prompt_ids", "stop_ids"]

logger = logging.getLogger(__name__)
MASK = "<|mask|>"
ANSWER_LENGTH = 512


def complete(
    model: nn.Module,
    tokenizer: Tokenizer | None,
    prompt: str | Sequence[int],
    settings: DrawSettings,
    *,
    input: str | None = None,
    stop: str | Sequence[str] = (),
    on_text: Callable[[str], Any] | None = None,
) -> decoding.Generation:
    """Continue a text or a list of ids. The result's `text` is the new part, without an end token.

    A diffusion model also fills the prompt's masks, and `text` then begins at the first of them.

    Args:
        model: A model of any kind.
        tokenizer: The model's tokenizer. Without one, the prompt must be ids.
        prompt: The text or ids to continue.
        settings: How many tokens to draw, and how.
        input: If given, the prompt is an instruction about this text, and both are formatted as in tuning.
        stop: Strings before the first of which the text ends.
        on_text: Called with each new piece of the text.
    """
    chat = getattr(settings, "chat", False) or input is not None
    if input is not None:
        if tokenizer is None or not isinstance(prompt, str):
            raise ForgeError("input needs a text prompt, and a model with a tokenizer. Leave it out.")
        ids = Layout(tokenizer).prompt(prompt, input)[0]
    else:
        ids = prompt_ids(model, tokenizer, prompt, chat=chat)
    endings = text_endings(model, tokenizer if isinstance(prompt, str) else None, chat=chat)
    return decoding.generate_batch(
        model,
        [ids],
        settings,
        tokenizer=tokenizer,
        stop=stop,
        on_text=on_text if tokenizer else None,
        **endings,
    )[0]


def text_endings(model: nn.Module, tokenizer: Tokenizer | None, *, chat: bool) -> dict[str, Any]:
    """Return `generate_batch`'s `end_ids` and `read` for prompts that `tokenizer` encoded."""
    end_ids = stop_ids(model, tokenizer, chat=chat)
    if tokenizer:
        with suppress(ForgeError):  # after training on infilling, a sentinel is where a plain text stops
            end_ids = [*end_ids, *Sentinels.find(tokenizer)[:3]]
    return {"end_ids": end_ids, "read": Layout(tokenizer).message if chat and tokenizer else str}


def stop_ids(model: nn.Module, tokenizer: Tokenizer | None, *, chat: bool = False) -> list[int]:
    """Return the end tokens that the model declares, and with `chat` also those that end an answer.

    A briefly tuned model still writes the sentinels of pretraining, which mark the end of a piece of text.
    """
    declared = as_model(model).end_ids
    if not (tokenizer and chat):
        return [*declared]
    layout = Layout(tokenizer)
    return [*declared, tokenizer.eos_id, layout.end_id, *layout.foreign_ids]


def prompt_ids(
    model: Any, tokenizer: Tokenizer | None, prompt: str | Sequence[int], *, chat: bool = False
) -> list[int]:
    """Return the ids that the model is given. For a diffusion model, each `<|mask|>` in a text is one mask."""
    if not isinstance(prompt, str):
        if chat:
            raise ForgeError("chat needs a text. Give prompt in place of prompt_ids, or leave chat off.")
        return list(prompt)
    if tokenizer is None:
        raise ForgeError(
            "This model has no tokenizer. Give the prompt as ids, with prompt_ids, or load it with a tokenizer."
        )
    if MASK not in prompt or not as_model(model).is_diffusion:
        ids = Layout(tokenizer).prompt(prompt)[0] if chat else tokenizer.encode_prompt(prompt)
        return ids or [tokenizer.eos_id]  # the token before every document in training
    if chat:
        raise ForgeError(f"A chat message cannot hold {MASK}. Leave chat off to fill masks.")
    first, *rest = prompt.split(MASK)
    after = (i for piece in rest for i in (model.config.mask_token_id, *tokenizer.encode_piece(piece)))
    return [*tokenizer.encode_prompt(first), *after]


class Answerer:
    """A model that answers instructions greedily. Prompts are formatted as in tuning, and thinking is left out.

    Args:
        model: A tuned model or a base.
        tokenizer: The model's tokenizer.
        gen_length: The most tokens in an answer.
        untuned: Switch off the adapter of a `LoraModel`, which gives its base's answers without a second copy.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        gen_length: int = ANSWER_LENGTH,
        *,
        untuned: bool = False,
    ) -> None:
        self.model, self._layout = as_model(model), Layout(tokenizer)
        self._end_ids = stop_ids(model, tokenizer, chat=True)
        self._settings = DrawSettings(gen_length=gen_length)
        self._switched: Callable[[], AbstractContextManager[Any]] = nullcontext
        if untuned:
            if not isinstance(model, LoraModel):
                raise ForgeError(
                    "untuned needs an adapter to switch off. Load the base with `answerer` instead."
                )
            self._switched = model.network.disable_adapter

    def __call__(self, instruction: str, input: str = "") -> str:
        """Answer one instruction. Raises `ForgeError` if the prompt leaves no room in the model's context."""
        return self._answer([self._layout.prompt(instruction, input)[0]], 1)[0]

    def answers(self, prompts: Sequence[tuple[str, str]], batch_size: int = 16) -> list[str]:
        """Answer each (instruction, input). The answer is empty where the prompt leaves no room for one."""
        encoded = (self._layout.prompt(*prompt)[0] for prompt in prompts)
        fitting = {index: ids for index, ids in enumerate(encoded) if len(ids) < self.model.context}
        if too_long := len(prompts) - len(fitting):
            logger.warning("%d prompts fill the model's whole context, and get no answer.", too_long)
        found = dict(zip(fitting, self._answer(list(fitting.values()), batch_size), strict=True))
        return [found.get(index, "") for index in range(len(prompts))]

    def _answer(self, prompts: list[list[int]], batch_size: int) -> list[str]:
        with self._switched():
            results = decoding.generate_batch(
                self.model, prompts, self._settings, end_ids=self._end_ids, batch_size=batch_size
            )
        written = (r.tokens[:-1] if r.finish_reason == "end" else r.tokens for r in results)
        return list(map(self._layout.decode, written, prompts))


def answerer(
    source: str | Path,
    device: str = "auto",
    *,
    gen_length: int = ANSWER_LENGTH,
    trust_remote_code: bool = False,
) -> Answerer:
    """Load a model as an `Answerer`.

    Args:
        source: A run, an adapter's folder, or a model's folder or name.
        device: `auto`, `cpu` or a GPU such as `cuda:1`.
        gen_length: The most tokens in an answer.
        trust_remote_code: Run the Python code that comes with the model.
    """
    files = find_model(source)
    model: LanguageModel
    config = own_config(files)
    is_long = config and not config.bidirectional and config.max_position_embeddings >= ROTARY_CONTEXT
    if config and (is_long or config.ternary or config.model_type == OWN_TYPE):
        model, tokenizer = load_model(files, device, trust_remote_code=trust_remote_code)
    else:  # through transformers, a small base gets the same longer context as an adapter on it
        model, tokenizer = load_causal(files, hardware.pick_device(device), trust_remote_code)
    if tokenizer is None:
        raise ForgeError(f"{source} has no tokenizer. Save one in its folder.")
    return Answerer(model, tokenizer, gen_length)
