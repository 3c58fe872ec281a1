"""A client that asks an OpenAI-compatible server, such as vLLM, for patches."""

import json
import os
import re
import threading
import time
from concurrent import futures
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import httpx

from forge_lab.errors import ForgeError
from forge_lab.keys import hide_keys
from forge_lab.migration.repair import ModelUnavailableError

_ROLE = (
    "You port CUDA to HIP for AMD GPUs. You get a problem and some code. Reply with all of that code, corrected, in "
    "one code block. Keep its meaning, its functions and its barriers. You may add #include lines and helper functions "
    "above it. A warp is 32 lanes, one half of a 64-lane wavefront, and CUDA's *_sync intrinsics may be used. "
    "Inline PTX may not."
)
_OPENAI = "https://api.openai.com"
_LONGEST = 4 * 2**20  # bytes of a reply
_RETRY_S = 0.5


class Endpoint:
    """A `Propose` function for the chat model `model` at `url`. Each whole answer must arrive within `seconds`.

    OpenAI gets the key in `OPENAI_API_KEY`, and any other server the one in `FORGE_LAB_ENDPOINT_KEY`. Redirects are
    not followed, so neither the key nor the code goes anywhere else.
    """

    def __init__(self, url: str, model: str, seconds: float) -> None:
        try:
            base = httpx.URL(url)
            self._url = base.copy_with(path=f"{base.path.rstrip('/')}/chat/completions")
        except (httpx.InvalidURL, ValueError):
            raise ForgeError(
                "endpoint is not an address. Give one such as http://localhost:8000/v1."
            ) from None
        self._server = f"{base.scheme}://{base.netloc.decode()}"  # for messages: the rest may hold a key
        self._variable = "OPENAI_API_KEY" if self._server == _OPENAI else "FORGE_LAB_ENDPOINT_KEY"
        self._key = os.environ.get(self._variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ForgeError(f"{self._variable} holds a character that no key has. Set it again.")
        # A gateway may take its key in the address.
        parts = re.findall(r"[^/?&=]{8,}", base.raw_path.decode())
        self._keys = [self._key, *parts, *map(unquote, parts)]
        self._model, self._seconds = model, min(seconds, 1e6)  # a socket's timeout can overflow

    def __call__(self, instruction: str, code: str) -> str:
        """Return the model's answer.

        Raises `ForgeError` if the server rejects this request, and `ModelUnavailableError` if no request can
        succeed.
        """
        prompt = f"{instruction}\n\n```cpp\n{code}\n```"
        messages = [{"role": "system", "content": _ROLE}, {"role": "user", "content": prompt}]
        try:
            status, reply = self._exchange({"model": self._model, "messages": messages, "temperature": 0})
        except (futures.TimeoutError, httpx.TimeoutException):
            problem = f"did not answer in {self._seconds:g} s. Raise endpoint_seconds."
            raise ModelUnavailableError(f"{self._server} {problem}") from None
        except httpx.HTTPError:
            problem = "cannot be reached, or broke off. Check the address, and that the server is running."
            raise ModelUnavailableError(f"{self._server} {problem}") from None
        match status, reply:
            case 200, {"choices": [{"message": {"content": str() | None as answer}}, *_]}:
                # A short key, such as "test", may also be a word of the code.
                return hide_keys(answer or "", *(key for key in self._keys if key not in code))
            case 200, _:
                problem = "did not answer with a chat completion. Check that the address ends in /v1."
            case 401 | 403, _:  # the message is left out, because it often quotes a part of the key
                problem = f"answered {status}. Set {self._variable} to its key."
            case 400, _:  # such as a prompt that is too long
                raise ForgeError(f"{self._server} refused the request{self._quote(reply)}.")
            case 404, _:
                problem = f"answered 404{self._quote(reply)}. Check the model's name, and that the address ends in /v1."
            case _ if 300 <= status < 400:
                problem = "answered with a redirect, which is not followed. Give the final address."
            case _:
                problem = f"answered {status}{self._quote(reply)}. See its log."
        raise ModelUnavailableError(f"{self._server} {problem}")

    def _quote(self, reply: object) -> str:
        """Return the message of an error `reply` in parentheses, or "" if it has none."""
        match reply:
            case (
                {"error": {"message": str(text)}}
                | {"error": str(text)}
                | {"message": str(text)}
                | {"detail": str(text)}
            ):
                return f" ({hide_keys(text, *self._keys)[:200]!a})"
        return ""

    def _exchange(self, request: dict[str, Any]) -> tuple[int, object]:
        """Return the status and the JSON of the reply to `request`, or None in place of anything but JSON.

        httpx's timeout applies to each read, so the request runs in a thread that is abandoned at the deadline.
        """
        reply: futures.Future[tuple[int, object]] = futures.Future()
        # Some servers want a key and take any. Compression is refused, so that the reply's size can be limited.
        headers = {"Authorization": f"Bearer {self._key or 'none'}", "Accept-Encoding": "identity"}
        headers["Content-Type"] = "application/json"

        def ask() -> None:
            try:
                reply.set_result(_post(client, self._url, json.dumps(request)))
            except Exception as error:
                reply.set_exception(error)

        with httpx.Client(headers=headers, timeout=self._seconds, follow_redirects=False) as client:
            threading.Thread(target=ask, daemon=True).start()
            return reply.result(self._seconds)


def _post(client: httpx.Client, url: httpx.URL, request: str) -> tuple[int, object]:
    """Post `request`, and once more if the server is busy or the connection fails."""
    with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
        status, reply = _post_once(client, url, request)
        if status < 500 and status != 429:
            return status, reply
    time.sleep(_RETRY_S)
    return _post_once(client, url, request)


def _post_once(client: httpx.Client, url: httpx.URL, request: str) -> tuple[int, object]:
    body = bytearray()
    with client.stream("POST", url, content=request) as response:
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > _LONGEST:
                return response.status_code, None
    try:
        return response.status_code, json.loads(body)
    except (ValueError, RecursionError):
        return response.status_code, None
