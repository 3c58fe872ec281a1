"""Check a model's whole fast path on a GPU against plain fp32, and turn off the stages that are wrong."""

from forge_lab.selfcheck.comparison import Trial, logit_results, sketch
from forge_lab.selfcheck.fallback import check, is_checked
from forge_lab.selfcheck.reference import recomputed
from forge_lab.selfcheck.stages import COMPILING, GRAPHS, Stages, shared_stages

__all__ = [
    "COMPILING",
    "GRAPHS",
    "Stages",
    "Trial",
    "check",
    "is_checked",
    "logit_results",
    "recomputed",
    "shared_stages",
    "sketch",
]
