"""Training pairs of CUDA and ROCm snippets, generated from model-written templates or mined from a project."""

from forge_lab.migration.pairs.families import KINDS, generate, leftovers, split
from forge_lab.migration.pairs.mining import mine
from forge_lab.migration.pairs.pair import PORT_INSTRUCTION, Pair, repair_prompt, write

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
