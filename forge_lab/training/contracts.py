"""Checks that a user's model, loss, optimizer and hooks do what the loop expects, made as early as they can be."""

import io
import logging
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab.data.examples import Example, Examples
from forge_lab.errors import ForgeError
from forge_lab.models.custom_code import is_transformers_model
from forge_lab.models.custom_modules import is_standard
from forge_lab.models.interface import LanguageModel, WrappedModel, saves_itself
from forge_lab.models.logits import cross_entropy, delegates, logits_of, training_inputs
from forge_lab.training.checkpoints import optimizer_state
from forge_lab.training.loop import Batch, Engine, make_batch, seeded_rng
from forge_lab.training.objectives import has_custom_loss, loss_parts

logger = logging.getLogger(__name__)
_PROBE_TOKENS = 16
_TRAINING_FIELDS = ("loss", "lr", "grad_norm", "tok_per_sec", "tokens", "elapsed_s")


def check_model(model: nn.Module, example: Example, vocab_size: int) -> None:
    """Raise a ForgeError now for what would otherwise fail at a later step, or at the first save.

    Args:
        model: Its trained 16-bit weights are converted to fp32. Of one with its own checkpoint format, only
            the loss is checked.
        example: A training example, for its length.
        vocab_size: The number of token ids in the data.
    """
    name = type(model).__name__
    has_weights = not any(weight.is_meta for weight in model.parameters())
    if saves_itself(model):
        if has_weights:
            _check_loss(model, example)
        return
    if non_tensors := [key for key, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        raise ForgeError(
            f"{name}'s state_dict holds {non_tensors[0]}, which is not a tensor and cannot be saved. Make it a buffer."
        )
    if len(example.input_ids) > (longest := WrappedModel(model).context):
        raise ForgeError(f"{name} has a context of {longest:,} tokens. Set context to that, or less.")
    halves = (torch.float16, torch.bfloat16)
    if half_weights := [
        weight for weight in model.parameters() if weight.requires_grad and weight.dtype in halves
    ]:
        logger.warning("%s's weights are converted to fp32: in 16 bits, small updates would be lost.", name)
        for weight in half_weights:
            weight.data = weight.data.float()
    if has_weights:
        _check_logits(model, example, vocab_size)
        _check_loss(model, example)


@torch.no_grad()
def _check_logits(model: nn.Module, example: Example, vocab_size: int) -> None:
    """Check the logits' shape and causality, on two rows that differ only in their second half."""
    name, weights = type(model).__name__, list(model.parameters())
    ids = torch.zeros(2, len(example.input_ids), dtype=torch.long, device=weights[0].device)
    if is_transformers_model(model):  # it may be large, and takes any length
        ids = ids[:, :_PROBE_TOKENS].clone()
    shared = ids.shape[1] // 2
    ids[1, shared:] = 1
    with torch.autocast(ids.device.type, torch.bfloat16, len({weight.dtype for weight in weights}) > 1):
        logits = logits_of(model.eval(), ids).float()
    if logits.shape[2] < vocab_size:
        raise ForgeError(
            f"{name} gives {logits.shape[2]:,} logits a token, and the data has {vocab_size:,} token ids. "
            "Enlarge its vocabulary, or convert the text with its tokenizer."
        )
    first, second = logits[:, :shared]
    # Only diffusion examples have weights, and a diffusion model is meant to look ahead.
    if getattr(example, "weights", None) is None and (first - second).norm() > 0.02 * first.norm():
        logger.warning(
            "%s's logits depend on later tokens, so it can read its targets. Is a causal mask missing?", name
        )


@torch.no_grad()
def _check_loss(model: nn.Module, example: Example) -> None:
    """Check that a user's `forward` that takes `targets` and `weights` returns the summed cross-entropy."""
    if not delegates(model, "targets", "weights") or is_standard(model.forward):
        return
    device = next(model.parameters()).device
    length = _PROBE_TOKENS if isinstance(model, LanguageModel) else None  # another may take one length only
    ids = torch.tensor(example.input_ids[:length], device=device).long().repeat(2, 1)
    targets, weights = ids.roll(-1, dims=1), torch.full(ids.shape, 0.5, device=device)
    logits = logits_of(model.eval(), ids, **training_inputs(model, ids, targets))
    expected, found = (
        cross_entropy(logits, targets, weights).item(),
        model(ids, targets=targets, weights=weights),
    )
    if (
        not (isinstance(found, Tensor) and found.numel() == 1)
        or abs(found.item() - expected) > 0.02 * expected
    ):
        raise ForgeError(
            f"Given targets and weights, {type(model).__name__}.forward must return the sum of each target's weight "
            "times the cross-entropy of its logits, and it returns something else. Leave those parameters out, and "
            "fit computes the loss from the logits. For another loss, subclass CrossEntropy."
        )


class SumCheck:
    """Warns, once, if a custom loss looks like a mean over its targets, which the loop would divide again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # An objective with its own feed also has its own divisor.
        self._due = has_custom_loss(engine.objective) and not hasattr(engine.objective, "feed")

    def try_copies(self, examples: Examples) -> None:
        """Compare the loss of the first example with that of two copies. A sum doubles, and a mean does not."""
        if self._due and (row := make_batch(examples, [0])).target_count:
            one, two = self._terms(row, 1), self._terms(row, 2)
            if means := [
                name for name, value in one.items() if value and abs(two.get(name, 0) / value - 1) < 0.1
            ]:
                self._warn(f"is the same for two copies of an example as for one ({', '.join(means)})")

    def check_first_loss(self, loss: float, val_loss: float) -> None:
        """Warn if the first step's loss is tiny. This finds a mean in training mode, which `try_copies` never runs."""
        if self._due and 0 < loss < val_loss / 20:
            self._warn(f"is {loss:.2g} a target, where the cross-entropy is {val_loss:.2g}")

    def _terms(self, row: Batch, copies: int) -> dict[str, float]:
        """Return the loss's terms. If it is one number near the cross-entropy, the difference is a term too."""
        engine, device = self._engine, self._engine.accelerator.device
        tensors = {name: torch.cat([tensor] * copies) for name, tensor in row.tensors.items()}
        [inputs] = Batch(tensors, 0).split(copies, device)
        with engine.evaluating(), engine.accelerator.autocast(), seeded_rng(device, 0):
            parts = {name: float(part) for name, part in loss_parts(engine.objective(**inputs)).items()}
            plain = float(engine.strategy.cross_entropy(**inputs))
        added = parts["loss"] - plain
        if len(parts) == 1 and 1e-5 < abs(added) / (plain or 1) < 0.5:  # less would be rounding
            return parts | {"what it adds to the cross-entropy": added}
        return parts

    def _warn(self, symptom: str) -> None:
        self._due = False
        if not self._engine.group.rank:
            logger.warning(
                "The loss of %s %s, so it may be a mean. Return a sum over the targets: fit divides by their count.",
                *(type(self._engine.objective).__name__, symptom),
            )


def check_optimizer_state(engine: Engine) -> None:
    """Raise a ForgeError unless a checkpoint could restore the optimizer. Call it after the first step."""
    buffer = io.BytesIO()
    try:
        torch.save(optimizer_state(engine)[1], buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise ForgeError(
            f"The state of {type(engine.optimizer).__name__} holds an object that cannot be loaded safely, so this "
            "run could not be resumed. Keep tensors, numbers, strings, lists and dicts there, or allow the "
            "object's class with torch.serialization.add_safe_globals."
        ) from None


def as_metrics(returned: Any, row: Mapping[str, Any]) -> dict[str, float]:
    """Convert the result of `on_validation` to floats. Refuse a name that `row` or a training row already has."""
    try:
        metrics = {str(name): float(value) for name, value in ({} if returned is None else returned).items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise ForgeError("on_validation must return a dict from names to single numbers.") from None
    if clashes := sorted({*row, *_TRAINING_FIELDS} & metrics.keys()):
        raise ForgeError(f"on_validation returned {clashes[0]}, which the log already has. Rename it.")
    return metrics
