"""The training pair, its two kinds of instruction, and its file format."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from forge_lab.storage import atomic_write

PORT_INSTRUCTION = "Port to ROCm where needed."


@dataclass(frozen=True)
class Pair:
    """One training example.

    Attributes:
        instruction: `PORT_INSTRUCTION`, or an instruction from `repair_prompt`.
        input: The code to port or repair.
        output: The correct answer.
        family: The template or file that it came from. `split` keeps a family together.
        kind: Its topic, such as one of `KINDS`.
        name: A file name whose suffix identifies the language.
    """

    instruction: str
    input: str
    output: str
    family: str = "added"
    kind: str = "added"
    name: str = "snippet.cu"


def repair_prompt(snippet: str, diagnostic: str) -> tuple[str, str]:
    """Return the instruction and input that ask a model to repair `snippet`, given the compiler's `diagnostic`.

    Only the first error's message is kept. Its path and line number mean nothing in a snippet, and Clang's "did you
    mean" misleads: for `__syncwarp` it suggests `__sync_swap`.
    """
    error = re.search(r"\berror: (.*)", diagnostic)
    message = error[1] if error else diagnostic.strip().partition("\n")[0]
    return f"Fix this error: {message.partition('; did you mean')[0].strip()}", snippet


def write(pairs: Iterable[Pair], path: str | Path) -> Path:
    """Write `pairs` to `path` as JSON Lines, which `forge-lab tune` reads, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.writelines(json.dumps(asdict(pair)).encode() + b"\n" for pair in pairs)
    return path
