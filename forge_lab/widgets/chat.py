"""A box to chat in."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from threading import RLock
from typing import Any, Protocol

import ipywidgets
from IPython.core.getipython import get_ipython

from forge_lab.errors import ForgeError
from forge_lab.widgets.waiting import WaitingSign

_BUBBLE = "white-space:pre-wrap; line-height:1.4; margin:4px 0; padding:6px 10px; border-radius:6px"
_STYLES = {
    "user": f"{_BUBBLE}; margin-left:15%; background:rgba(31,119,180,.18)",
    "model": f"{_BUBBLE}; margin-right:15%; background:rgba(128,128,128,.15); font-family:monospace",
    "notice": "line-height:1.4; opacity:.7; font-style:italic",
}
_REDRAW_S = 0.05  # Jupyter drops messages when a kernel sends more than 1,000 a second
# Answers are written in a thread, which leaves the kernel free to receive Stop. All boxes share one, and cells wait for
# it, because they may use the same model.
_WRITER = ThreadPoolExecutor(1, "chat")


class Conversation(Protocol):
    """The part of `forge_lab.recipes.chat.Chat` that `ChatBox` uses."""

    notice: str

    def send(self, message: str, on_text: Callable[[str], Any]) -> str: ...

    def reset(self) -> None: ...


@dataclass
class _Exchange:
    message: str
    answer: str = ""
    notice: str = "…"
    stopped: bool = False
    done: bool = False


class ChatBox(ipywidgets.VBox):
    """A widget for talking to `chat`, with a transcript and a text field. Answers appear as they are generated.

    A message that is sent during an answer waits its turn.
    """

    def __init__(self, chat: Conversation) -> None:
        self.chat, self._exchanges, self._drawing = chat, list[_Exchange](), RLock()
        self._typed: list[str] = []  # what the browser took from the field for the coming click
        self.transcript = ipywidgets.HTML(layout={"flex_flow": "column-reverse", "overflow": "auto"})
        self.field = ipywidgets.Textarea(placeholder="Your message", rows=2, layout={"flex": "1"})
        self.send_button = ipywidgets.Button(description="Send", button_style="primary")
        self.stop_button = ipywidgets.Button(description="Stop", disabled=True)
        self.reset_button = ipywidgets.Button(description="New chat")
        controls = [self.field, self.send_button, self.stop_button, self.reset_button]
        controls.append(WaitingSign(self.send_button))
        if find_spec("anywidget"):
            from forge_lab.widgets.frontend import MessageSender

            controls.insert(2, sender := MessageSender())
            sender.on_msg(lambda _, content, __: self._typed.append(content["message"]))
        self.send_button.on_click(self._send_typed)
        self.stop_button.on_click(lambda _: self.stop())
        self.reset_button.on_click(lambda _: self.reset())
        super().__init__([self.transcript, ipywidgets.HBox(controls)])

    def send(self, message: str) -> None:
        """Send a message, and wait for its answer. An interrupt stops it."""
        self._queue(message)
        self._wait()

    def stop(self) -> None:
        """Stop the answer that is being written, and any that wait. The model will not see those exchanges."""
        for exchange in self._exchanges:
            exchange.stopped = True

    def reset(self) -> None:
        """Clear the transcript and start a new conversation."""
        self.stop()
        self._wait()
        self.chat.reset()
        self._exchanges = []
        self._draw()

    def _send_typed(self, _button: object) -> None:
        if self._typed:
            message = self._typed.pop()
        else:  # the browser's script has not loaded
            message, self.field.value = self.field.value, ""
        if shell := get_ipython():
            self._queue(message)
            shell.events.register("pre_run_cell", self._wait)
        else:  # nothing could make other code wait for the model
            self.send(message)

    def _queue(self, message: str) -> None:
        if message.strip():
            self._exchanges.append(exchange := _Exchange(message))
            self._draw()
            _WRITER.submit(self._answer, exchange)

    def _wait(self, _cell: object = None) -> None:
        """Wait until every message has its answer. An interrupt stops them."""
        idle = _WRITER.submit(int)
        try:
            idle.result()
        except KeyboardInterrupt:
            self.stop()
            idle.result()
        if shell := get_ipython():
            with suppress(ValueError):  # a hook that stayed would keep the model in memory
                shell.events.unregister("pre_run_cell", self._wait)

    def _answer(self, exchange: _Exchange) -> None:
        next_draw = 0.0

        def show(text: str) -> None:
            nonlocal next_draw
            if exchange.stopped:
                raise KeyboardInterrupt
            exchange.answer += text
            if text and time.monotonic() >= next_draw:
                self._draw()
                next_draw = time.monotonic() + _REDRAW_S

        try:
            show("")
            self.chat.send(exchange.message, show)
            exchange.notice = self.chat.notice
        except KeyboardInterrupt:
            exchange.notice = "Stopped. The model will not see this exchange."
        except Exception as error:  # nobody would see it in this thread
            exchange.notice = str(error) if isinstance(error, ForgeError) else repr(error)
            self.field.value = self.field.value or exchange.message
        exchange.done = True
        self._draw()

    def _draw(self) -> None:
        with self._drawing:  # or one thread's older transcript could replace the other's
            body = "".join(
                f'<div style="{_STYLES[kind]}">{escape(text)}</div>'
                for each in self._exchanges
                for kind, text in (("user", each.message), ("model", each.answer), ("notice", each.notice))
                if text
            )
            # The classes keep MathJax from typesetting whatever stands between two dollar signs.
            self.transcript.value = f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
            self.transcript.layout.height = "26em" if body else "auto"  # or a growing answer would move Stop
            self.stop_button.disabled = all(each.done for each in self._exchanges)
