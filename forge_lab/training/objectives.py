"""Objectives: a model and its loss in one module, which is what DDP and FSDP2 wrap."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab.errors import ForgeError
from forge_lab.kernels.cross_entropy import Teacher, head_cross_entropy, teacher_probabilities
from forge_lab.models import as_model
from forge_lab.models.interface import WrappedModel
from forge_lab.models.logits import chunks_loss, factors_at, loss_of, target_positions


class CrossEntropy(nn.Module):
    """A model with its loss: the sum of the targets' cross-entropies, in fp32.

    The loop divides by the count of targets in the whole step. Averaging each micro-batch first would
    overweight those with few targets.

    For another loss, override `forward`. It returns a sum over the targets, or a dict of such sums. Each
    entry is logged by name. Training minimises the entry "loss" if there is one, and otherwise their total.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = (
            model.network if type(model) is WrappedModel else model
        )  # the module as its author wrote it

    def forward(self, input_ids: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the training loss. The arguments are those of `cross_entropy`."""
        return self.cross_entropy(input_ids, targets, weights)

    def cross_entropy(self, input_ids: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the summed cross-entropy. Validation calls this, whatever `forward` computes.

        Args:
            input_ids: [batch, tokens].
            targets: [batch, tokens]: the id to predict at each position, or `IGNORE`.
            weights: [batch, tokens], or None: a factor on each target's loss.
        """
        return loss_of(self.model, input_ids, targets, weights)

    def activations_per_token(self) -> int:
        """Return a lower bound on the activations that an eager training pass stores per token; 0 if unknown."""
        return as_model(self.model).activations_per_token()


class Distillation(CrossEntropy):
    """Cross-entropy against a mixture of a frozen teacher's prediction and the target.

    The gradient is that of (1 - share) * cross-entropy + share * KL(teacher, model). The value is the plain
    cross-entropy, so that the curves of runs with and without a teacher can be compared.

    Args:
        model: The student, which is trained.
        teacher: A model with the same tokenizer. Either embedding may be padded. It is frozen.
        share: The teacher's weight in the mixture, from 0 to 1. If it changes during a run, set it to a tensor,
            so that the loss is not compiled again for each value.
    """

    def __init__(self, model: nn.Module, teacher: nn.Module, share: float | Tensor) -> None:
        super().__init__(model)
        self.teacher, self.share = teacher.requires_grad_(False), share

    def forward(self, input_ids: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if not (self.training and (isinstance(self.share, Tensor) or self.share)):
            return self.cross_entropy(input_ids, targets, weights)
        places = target_positions(targets)
        with torch.no_grad():
            taught = Teacher(*factors_at(self.teacher.eval(), input_ids, targets, places), self.share)
        states, head = factors_at(self.model, input_ids, targets, places)
        targets, weights = targets.flatten()[places], None if weights is None else weights.flatten()[places]
        if head is None or (weights is not None and weights.requires_grad):
            return self._from_logits(_logits(states, head), _logits(*taught[:2]), targets, weights)
        return head_cross_entropy(states, head, targets, weights, taught)

    def _from_logits(
        self, logits: Tensor, teacher_logits: Tensor, targets: Tensor, weights: Tensor | None
    ) -> Tensor:
        log_probs, row_weights = logits.float().log_softmax(-1), 1.0 if weights is None else weights
        teacher_probs = teacher_probabilities(teacher_logits, logits.shape[1])
        hard = (F.nll_loss(log_probs, targets, reduction="none") * row_weights).sum()
        soft = -((teacher_probs * log_probs).sum(-1) * row_weights).sum()
        mixed = torch.lerp(hard, soft, self.share)
        return hard.detach() + (mixed - mixed.detach())

    def activations_per_token(self) -> int:
        """Return the student's count, plus the teacher's logits if it may hold them and the student does not."""
        only_teacher = chunks_loss(self.model) and not chunks_loss(self.teacher)
        return super().activations_per_token() + (self.model.lm_head.out_features if only_teacher else 0)


def _logits(states: Tensor, head: Tensor | None) -> Tensor:
    return states if head is None else F.linear(states, head)


def as_objective(module: Any) -> CrossEntropy:
    """Wrap a bare model in `CrossEntropy`, and return an objective unchanged."""
    if not isinstance(module, nn.Module):
        raise ForgeError(f"fit trains a torch.nn.Module, and was given a {type(module).__name__}.")
    objective: Any = module
    # A model's `targets` are optional, and an objective's are not.
    targets = inspect.signature(module.forward).parameters.get("targets")
    if not (
        isinstance(module, CrossEntropy)
        or (targets and targets.default is targets.empty and hasattr(module, "model"))
    ):
        objective = CrossEntropy(module)
    if not any(weight.requires_grad for weight in objective.parameters()):
        raise ForgeError(f"{type(objective.model).__name__} has no weight that requires a gradient.")
    return objective


def has_custom_loss(objective: nn.Module) -> bool:
    """Return whether the loss may be other than a sum over the rows: a user's own, or one that balances experts."""
    own = type(objective).forward not in (CrossEntropy.forward, Distillation.forward)
    return own or balances_experts(objective)


def balances_experts(objective: nn.Module) -> bool:
    return bool(getattr(objective.model, "balance_weight", 0))


def loss_parts(output: Any) -> dict[str, Tensor]:
    """Convert an objective's result to named scalars. "loss" comes first, and is the one that is trained on."""
    parts = dict(output) if isinstance(output, Mapping) else {"loss": output}
    if not parts or not all(isinstance(part, Tensor) and part.numel() == 1 for part in parts.values()):
        raise ForgeError(
            "An objective's forward must return one number as a tensor, the sum over its targets, "
            "or a dict of such tensors."
        )
    parts = {name: part.reshape(()) for name, part in parts.items()}
    return {"loss": parts.pop("loss") if "loss" in parts else sum(parts.values()), **parts}
