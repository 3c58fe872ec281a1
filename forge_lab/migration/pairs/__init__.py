"""Training pairs of CUDA and ROCm snippets, generated from model-written templates or mined from a project."""

from forge_lab.migration.pairs.families import (
    KINDS,
    PORT_INSTRUCTION,
    Pair,
    generate,
    leftovers,
    repair_prompt,
    split,
    write,
)
from forge_lab.migration.pairs.mining import mine

__all__ = [
    "KINDS",
    "PORT_INSTRUCTION",
    "Pair",
    "generate",
    "leftovers",
    "mine",
    "repair_prompt",
    "split",
    "write",
]
