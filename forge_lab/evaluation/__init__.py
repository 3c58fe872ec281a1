"""Score a model on text, on code, and on the tasks of lm-evaluation-harness."""

from forge_lab.evaluation.scorer import Likelihood, Scorer, continuation_row

__all__ = ["Likelihood", "Scorer", "continuation_row"]
