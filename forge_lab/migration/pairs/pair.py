"""A training pair, its two prompts, and its file."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from forge_lab.storage import atomic_write

PORT_INSTRUCTION = "Port to ROCm where needed."


@dataclass(frozen=True)
class Pair:
    """Pairs of one `family` are variations of one program. `name` is a file name that tells the language."""

    instruction: str
    input: str
    output: str
    family: str = "added"
    kind: str = "added"
    name: str = "snippet.cu"


def repair_prompt(snippet: str, diagnostic: str) -> tuple[str, str]:
    """The instruction and input to which the answer is the repaired snippet.

    Of the compiler's output, only the words of the first error are kept. The snippet has no path or line
    numbers, and a guess at the spelling misleads: for `__syncwarp` it is `__sync_swap`.
    """
    error = re.search(r"\berror: (.*)", diagnostic)
    message = error[1] if error else diagnostic.strip().partition("\n")[0]
    return f"Fix this error: {message.partition('; did you mean')[0].strip()}", snippet


def write(pairs: Iterable[Pair], path: str | Path) -> Path:
    """JSON Lines, as `forge-lab tune` reads them."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.writelines(json.dumps(asdict(pair)).encode() + b"\n" for pair in pairs)
    return path
