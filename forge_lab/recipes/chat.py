"""A conversation with a model, for the terminal and the notebook's widget."""

from collections.abc import Callable
from typing import Any

from torch import nn

from forge_lab import decoding
from forge_lab.data.conversations.chat import Layout
from forge_lab.data.text.records import Turn
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.models import as_model
from forge_lab.recipes.generate import stop_ids
from forge_lab.settings import ReplySettings


class Chat:
    """A conversation. It formats turns as tuning does, streams each answer, and keeps the cache between turns.

    Args:
        model: A model of any kind.
        tokenizer: The model's tokenizer.
        settings: The system prompt, and how answers are sampled.

    Attributes:
        turns: The questions and answers that the model still sees.
        notice: What the user should know about the last answer, or an empty string.
    """

    def __init__(
        self, model: nn.Module, tokenizer: Tokenizer | None, settings: ReplySettings | None = None
    ) -> None:
        if tokenizer is None:
            raise ForgeError(
                "This model has no tokenizer, so it cannot chat. Save one in its folder, or load it with one."
            )
        self.model, self.layout, self.settings = (
            as_model(model),
            Layout(tokenizer),
            settings or ReplySettings(),
        )
        self.cache = decoding.PrefixCache()
        self.turns: list[Turn] = []
        self.notice = ""
        self._end_ids = stop_ids(model, tokenizer, chat=True)
        self._sent = 0

    def reset(self) -> None:
        """Forget the conversation. The system prompt stays."""
        self.turns = []

    def send(self, message: str, on_text: Callable[[str], Any] = len) -> str:
        """Return the answer, and call `on_text` with each piece of it as it is written.

        The oldest exchanges are dropped when the context has too little room for an answer. After an error or
        an interrupt, the conversation is as it was before the message.
        """
        settings, turns = self.settings, [*self.turns, Turn("user", message)]
        system = [Turn("system", settings.system)] if settings.system else []
        room = self.model.context - min(settings.gen_length, self.model.context // 4)
        while len(prompt := self.layout.prompt_ids(system + turns)) > room and len(turns) > 1:
            turns = turns[2:]
        length = max(min(settings.gen_length, self.model.context - len(prompt)), 1)
        # Another seed for each message, so that a question asked again can get another answer.
        drawing = settings.replace(gen_length=length, seed=(settings.seed + self._sent) % 2**63)
        self._sent += 1
        result = decoding.stream(
            self.model,
            prompt,
            drawing,
            on_text,
            tokenizer=self.layout.tokenizer,
            end_ids=self._end_ids,
            cache=self.cache,
            read=self.layout.message,
        )
        answer = result.text or ""
        notices = [] if answer.strip() else ["The answer is empty."]
        if len(turns) <= len(self.turns):
            notices.append("The oldest turns no longer fit in the model's context, and were dropped.")
        if result.finish_reason != "end":
            limit = "gen_length" if length == settings.gen_length else "the end of the model's context"
            notices.append(f"The answer was cut at {limit}.")
        self.turns, self.notice = [*turns, Turn("assistant", answer)], " ".join(notices)
        return answer
