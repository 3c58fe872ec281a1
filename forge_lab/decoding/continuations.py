"""A prompt's growing continuation: its stop conditions, its text, and the cache that the next turn reuses."""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from forge_lab.data.tokenizer import INCOMPLETE, Tokenizer
from forge_lab.decoding.sampling import NOT_FINITE
from forge_lab.errors import ForgeError

FinishReason = Literal["end", "stop", "gen_length", "context"]


@dataclass(frozen=True)
class Generation:
    """The result of decoding one prompt: the new tokens, and why decoding stopped.

    `tokens` include the end token, or the token that completed a stop string. `text` includes neither, and is
    None without a tokenizer. There are fewer `forward_passes` than tokens if guesses were right.
    """

    tokens: list[int]
    forward_passes: int = field(compare=False)
    finish_reason: FinishReason
    text: str | None = None


@dataclass(frozen=True)
class Endings:
    """The end tokens and stop strings that end a continuation early. Stop strings need the tokenizer.

    `read` maps the text written so far to the part that counts: the result's text, in which stop strings are sought.
    """

    end_ids: Collection[int] = ()
    stop: Sequence[str] = ()
    tokenizer: Tokenizer | None = None
    read: Callable[[str], str] = str

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ForgeError("A stop string is empty or is not text. Give each at least one character.")
        if self.stop and self.tokenizer is None:
            raise ForgeError("Stop strings need a tokenizer. Give one, or stop at end_ids.")


class Continuation:
    """The tokens written after one prompt.

    Args:
        prompt: The ids that the model was given.
        gen_length: The most new tokens that were asked for.
        room: The most that fit in the model's context.
        endings: End tokens, stop strings and the tokenizer.
        on_text: Called with each new piece of text. The pieces add up to the result's `text`.
        seed: Of its samples.
        on_end: Called when a token ends it.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        gen_length: int,
        room: int,
        endings: Endings,
        on_text: Callable[[str], Any] | None = None,
        seed: int = 0,
        on_end: Callable[[], Any] | None = None,
    ) -> None:
        self.prompt, self.seed = [int(token) for token in prompt], seed
        self.limit, self.endings = min(gen_length, room), endings
        self.tokens: list[int] = []
        self.guessed = 0  # of those tokens, the ones that needed no pass of their own
        self._at_limit: FinishReason = "gen_length" if gen_length <= room else "context"
        self.reason: FinishReason | None = None if self.limit else self._at_limit
        self._on_text, self._on_end, self._sent = on_text, on_end, 0
        self.is_watched = bool(
            on_text or len(endings.end_ids) or endings.stop
        )  # whether tokens are needed soon

    def extend(self, tokens: Sequence[int]) -> None:
        """Append new tokens, drop any after the end, and stream the text that is now final."""
        if self.reason:
            return
        known = len(self.tokens)
        for token in tokens:
            if token == NOT_FINITE:
                raise ForgeError("The model's logits are not finite. Use another checkpoint.")
            self.tokens.append(token)
            if token in self.endings.end_ids:
                self.reason = "end"
            elif len(self.tokens) == self.limit:
                self.reason = self._at_limit
            if self.reason:
                break
        written = len(self.tokens) - (self.reason == "end")
        if self.endings.stop and self._first_stop(self._decode(written)) is not None:
            counts = range(known + 1, written + 1)
            del self.tokens[next(n for n in counts if self._first_stop(self._decode(n)) is not None) :]
            self.reason = "stop"
        if self._on_text and len(text := self._settled_text()) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
        if self.reason and self._on_end:
            self._on_end()

    def result(self) -> Generation:
        assert self.reason
        text = self._settled_text() if self.endings.tokenizer else None
        return Generation(self.tokens, len(self.tokens) - self.guessed, self.reason, text)

    def _settled_text(self) -> str:
        """Return the text, without a tail that more tokens could turn into a character or a stop string."""
        text = self._decode(len(self.tokens) - (self.reason == "end"))
        if self.reason:
            return text[: self._first_stop(text)]
        text = text.rstrip(INCOMPLETE)
        begun = (n for stop in self.endings.stop for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.endings.stop if stop in text), default=None)

    def _decode(self, count: int) -> str:
        assert self.endings.tokenizer
        return self.endings.read(self.endings.tokenizer.text_after(self.prompt, self.tokens[:count]))


class PrefixCache:
    """The keys and values of a conversation, kept from one call of `stream` to the next.

    Give each call the whole conversation so far. The model then computes only what follows the longest prefix
    that it has seen, so earlier turns may be edited or dropped. Call `clear` after changing the model's weights.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.reused = 0  # the tokens that the last call did not have to compute
        self.tokens: list[int] = []  # those whose keys and values it holds
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._state: Any = None

    def take(self, model: nn.Module, prompt: Sequence[int]) -> tuple[int, Any]:
        """Empty the cache. Return how many of the prompt's tokens it covered, and the state that `put` stored."""
        count, state = 0, self._state
        if self._model() is model:
            # The last token is always computed, since its logits are needed.
            pairs = list(zip(self.tokens, prompt[:-1], strict=False))
            count = next((n for n, (old, new) in enumerate(pairs) if old != new), len(pairs))
        self.clear()
        self.reused = count
        return count, state if count else None

    def put(self, model: nn.Module, tokens: list[int], state: Any) -> None:
        self._model, self.tokens, self._state = weakref.ref(model), [*tokens], state


def check_prompt(prompt: Sequence[int], vocab_size: int, longest: int) -> None:
    """Raise if a prompt is empty, has more than `longest` tokens, or has an id outside the vocabulary."""
    if not len(prompt):
        raise ForgeError("The prompt is empty. Give at least one token.")
    if len(prompt) > longest:
        raise ForgeError(
            f"The prompt has {len(prompt):,} tokens, and the model's context has room for {longest:,}. Shorten it."
        )
    if outside := [token for token in prompt if not 0 <= token < vocab_size]:
        raise ForgeError(
            f"The prompt's id {outside[0]} is outside the model's vocabulary. Use ids from 0 to {vocab_size - 1}."
        )
