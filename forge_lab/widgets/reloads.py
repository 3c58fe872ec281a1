"""Lets a reloaded page get its widgets back while a cell is running."""

from functools import cache
from typing import Any

from IPython import get_ipython


@cache
def answer_reloads() -> None:
    """From now on, answer a page's request for the widgets' state at once, instead of after the running cell.

    ipykernel 7 receives shell messages on a thread of their own, and queues them for the main thread. This answers
    the two messages of that request on the receiving thread. They only read state. In other kernels it does nothing.
    """
    kernel: Any = getattr(get_ipython(), "kernel", None)
    if not (getattr(kernel, "shell_channel_thread", None) and hasattr(kernel, "shell_channel_thread_main")):
        return

    async def receive(frames: list[Any]) -> None:
        try:
            if _answer(kernel, frames):
                return
        except Exception:  # the kernel must still get the message
            kernel.log.debug("Could not look for a request for the widgets' state", exc_info=True)
        await kernel.shell_channel_thread_main(frames)

    kernel.shell_stream.io_loop.add_callback(kernel.shell_stream.on_recv, receive, copy=False)


def _answer(kernel: Any, frames: list[Any]) -> bool:
    """Handle a message if it belongs to ipywidgets' control channel. Return whether it did."""
    identities, parts = kernel.session.feed_identities(frames, copy=False)
    message = kernel.session.deserialize(parts, content=False, copy=False)  # checks the signature
    if (kind := message["msg_type"]) not in ("comm_open", "comm_msg"):
        return False
    content = kernel.session.unpack(message["content"])
    comm = kernel.comm_manager.comms.get(content["comm_id"])
    if (comm.target_name if comm else content.get("target_name")) != "jupyter.widget.control":
        return False
    kernel.shell_handlers[kind](None, identities, kernel.session.deserialize(parts, copy=False))
    return True
