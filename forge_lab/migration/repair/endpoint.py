"""A client that asks an OpenAI-compatible server, such as vLLM, for patches."""

import os

from forge_lab.errors import ForgeError, first_line
from forge_lab.migration.repair.repairer import ModelUnavailableError

_ROLE = (
    "You port CUDA to HIP for AMD GPUs. You get a problem and some code. Reply with all of that code, corrected, in "
    "one code block. Keep its meaning, its functions and its barriers. You may add #include lines and helper functions "
    "above it. A warp is 32 lanes, one half of a 64-lane wavefront, and CUDA's *_sync intrinsics may be used. "
    "Inline PTX may not."
)


class Endpoint:
    """A `Propose` function for the chat model `model` at `url`.

    It waits up to `seconds` for each answer, and reads the API key from `OPENAI_API_KEY`.
    """

    def __init__(self, url: str, model: str, seconds: float) -> None:
        import openai

        key = os.environ.get("OPENAI_API_KEY") or "none"  # the client requires one, even for a local server
        self._client = openai.OpenAI(base_url=url, api_key=key, timeout=seconds, max_retries=1)
        self._url, self._model, self._seconds = url, model, seconds

    def __call__(self, instruction: str, code: str) -> str:
        """Return the model's answer.

        Raises `ForgeError` if the server rejects this request, and `ModelUnavailableError` if no request can
        succeed.
        """
        import openai

        try:
            reply = self._client.chat.completions.create(
                model=self._model,
                messages=[
                    {"role": "system", "content": _ROLE},
                    {"role": "user", "content": f"{instruction}\n\n```cpp\n{code}\n```"},
                ],
                temperature=0,
            )
            return str(reply.choices[0].message.content or "")
        except openai.BadRequestError as error:  # such as a prompt that is too long
            raise ForgeError(f"{self._url} refused the request ({first_line(error)[:200]}).") from None
        except openai.APITimeoutError:
            problem = f"did not answer in {self._seconds:g} s. Raise endpoint_seconds."
        except openai.APIConnectionError:
            problem = "cannot be reached. Check the address, and that the server is running."
        except openai.APIStatusError as error:
            remedies = {
                401: "Set OPENAI_API_KEY.",
                404: "Check the model's name, and that the address ends in /v1.",
            }
            problem = f"answered {first_line(error)[:200]}. {remedies.get(error.status_code, 'See its log.')}"
        except (openai.APIError, AttributeError, IndexError, TypeError, ValueError):
            problem = "did not answer with a chat completion. Check that the address ends in /v1."
        raise ModelUnavailableError(f"{self._url} {problem}")
