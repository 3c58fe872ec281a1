"""Learning from feedback on whole answers: from preferences (DPO) and from a reward (GRPO)."""

from forge_lab.feedback.dpo import DPO
from forge_lab.feedback.grpo import GRPO, advantages

__all__ = ["DPO", "GRPO", "advantages"]
