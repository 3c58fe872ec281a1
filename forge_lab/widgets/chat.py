"""A box to chat in."""

from collections.abc import Callable
from html import escape
from typing import Any, Protocol

import ipywidgets

from forge_lab.errors import ForgeError
from forge_lab.widgets.waiting import WaitingSign

_BUBBLE = "white-space:pre-wrap; line-height:1.4; margin:4px 0; padding:6px 10px; border-radius:6px"
_STYLES = {
    "user": f"{_BUBBLE}; margin-left:15%; background:rgba(31,119,180,.18)",
    "model": f"{_BUBBLE}; margin-right:15%; background:rgba(128,128,128,.15); font-family:monospace",
    "notice": "line-height:1.4; opacity:.7; font-style:italic",
}


class Conversation(Protocol):
    """The part of `forge_lab.recipes.chat.Chat` that `ChatBox` uses."""

    notice: str

    def send(self, message: str, on_text: Callable[[str], Any]) -> str: ...

    def reset(self) -> None: ...


class ChatBox(ipywidgets.VBox):
    """A widget for talking to `chat`, with a transcript and a text field. Answers appear as they are generated."""

    def __init__(self, chat: Conversation) -> None:
        self.chat, self._entries = chat, list[list[str]]()
        self.transcript = ipywidgets.HTML()
        self.field = ipywidgets.Textarea(placeholder="Your message", rows=2, layout={"flex": "1"})
        self.send_button = ipywidgets.Button(description="Send", button_style="primary")
        self.reset_button = ipywidgets.Button(description="New chat")
        waiting = WaitingSign(self.send_button)  # first, so that it clears before the answer is generated
        self.send_button.on_click(lambda _: self.send(self.field.value))
        self.reset_button.on_click(lambda _: self.reset())
        controls = ipywidgets.HBox([self.field, self.send_button, self.reset_button, waiting])
        super().__init__([self.transcript, controls])

    def send(self, message: str) -> None:
        """Send a message, as the button does."""
        if not message.strip():
            return
        answer = ["model", ""]
        self._entries += [["user", message], answer]
        self.field.value, self.send_button.disabled = "", True

        def show(text: str) -> None:
            answer[1] += text
            self._draw()

        try:
            show("")
            self.chat.send(message, show)
            notice = self.chat.notice
        except (ForgeError, KeyboardInterrupt) as error:  # raised in a callback, it would go to a hidden log
            notice, self.field.value = str(error) or "Stopped. The model will not see this exchange.", message
        finally:
            self.send_button.disabled = False
        self._entries.append(["notice", notice])
        self._draw()

    def reset(self) -> None:
        """Clear the transcript and start a new conversation."""
        self.chat.reset()
        self._entries = []
        self._draw()

    def _draw(self) -> None:
        body = "".join(
            f'<div style="{_STYLES[kind]}">{escape(text)}</div>' for kind, text in self._entries if text
        )
        # The classes keep MathJax from typesetting whatever stands between two dollar signs.
        self.transcript.value = f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
