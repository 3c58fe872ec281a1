"""The trials by which `selfcheck` compares a training step and a validation with fp32."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from forge_lab import selfcheck
from forge_lab.data.examples import IGNORE
from forge_lab.models.logits import logits_of, training_inputs
from forge_lab.selfcheck import COMPILING, Stages, Trial, logit_results, sketch
from forge_lab.training.accelerator import layers_of, replace_forward
from forge_lab.training.objectives import balances_experts, has_custom_loss
from forge_lab.training.parallel import local_part

if TYPE_CHECKING:
    from forge_lab.training.loop import Engine

Inputs = dict[str, Tensor]
SHORTEST, LONGEST = 128, 1024  # tokens of a row that the reference computes, if it has as many
WEIGHTS_TIMES_TOKENS = 2e12  # at most, for such a row: this bounds the reference's arithmetic
VALIDATED_TOKENS = 256
FP16_SCALES = (1.0, 2.0**-7, 2.0**-14)  # the next is tried after an overflow, as the loss scaler would


class PathChecks:
    """Decides when an engine's step is checked: at first, and again when lengths begin to vary.

    A short row cannot show every fault, so varying lengths are checked each time they double, up to `SHORTEST`.
    """

    def __init__(self) -> None:
        self._reached = {False: 0, True: 0}  # the `_size_class` that was checked, by whether lengths vary

    def before_step(self, engine: Engine, micro_batches: list[Inputs], any_length: bool) -> None:
        if not selfcheck.is_checked(engine.accelerator.device):
            return
        inputs = _largest(micro_batches)
        if engine.group.sum(_size_class(inputs) > self._reached[any_length])[0]:  # the ranks check together
            with _without_zeros(engine.objective):
                _check_step(engine, inputs, any_length)
            self._reached[any_length] = max(_size_class(inputs), self._reached[any_length])


def _largest(micro_batches: list[Inputs]) -> Inputs:
    return max(micro_batches, key=lambda inputs: inputs["input_ids"].numel())


def _size_class(inputs: Inputs) -> int:
    return min(inputs["input_ids"].shape[1], SHORTEST).bit_length()


def _check_step(engine: Engine, inputs: Inputs, any_length: bool) -> None:
    """Check the loss and gradients of a micro-batch like `inputs`.

    The fast pass has the job's own shape, so it runs the job's compiled code. Few of its rows have targets, and the
    reference computes those alone, a layer at a time. A model that mixes rows, looks ahead or cannot recompute its
    layers agrees on the second trial, which has no such savings. One with other randomness than `nn.Dropout` is
    checked in evaluation mode.
    """
    parameters = sum(weight.numel() for weight in engine.objective.parameters())

    def trials(training: bool) -> list[Trial]:
        padded, small = _few_rows(inputs, parameters)
        other = {name: x.flip(1) for name, x in inputs.items()}  # in which rounding flips other choices
        return [
            Trial(partial(fast, given, training, lean), partial(_gradients, engine, plain, training, lean))
            for given, plain, lean in ((padded if training else small, small, True), (other, other, False))
        ]

    def fast(given: Inputs, training: bool, lean: bool, off: Stages) -> dict[str, Tensor]:
        compiled = training and engine.fast_path.compiled is not None and COMPILING not in off
        for scale in FP16_SCALES if engine.scaler.is_enabled() else FP16_SCALES[:1]:
            with engine.fast_path.active(any_length, compiled=compiled, dropout=False):
                results = _gradients(engine, given, training, lean and not compiled, scale, compiled)
            if all(engine.group.gather(all(result.isfinite().all() for result in results.values()))):
                break
        return results

    rows, length = inputs["input_ids"].shape
    shape = (rows, _size_class(inputs) if any_length else length, any_length, *_facts(engine))
    off = selfcheck.check(
        "a training step",
        engine.objective,
        (*shape, engine.settings.grad_checkpoint),
        partial(trials, True),
        partial(trials, False),
        own_stages=[COMPILING] if engine.fast_path.compiled else [],
        group=engine.group,
    )
    if COMPILING in off:
        engine.fast_path.compiled = None


def check_validation(engine: Engine, micro_batches: list[Inputs], any_length: bool) -> None:
    """Check the logits of two rows. Without gradients, they come from other kernels than a step's.

    Call it before each validation, since the outcome for a new model's weights may not hold for the trained ones.
    """
    if not selfcheck.is_checked(engine.accelerator.device):
        return
    model, inputs = engine.objective.model, _largest(micro_batches)
    small = {name: tensor[:2, :VALIDATED_TOKENS].contiguous() for name, tensor in inputs.items()}
    other = {name: tensor[-2:].flip(1) for name, tensor in inputs.items()}  # uncut, as some models need

    def logits(given: Inputs) -> dict[str, Tensor]:
        ids = given["input_ids"]
        with engine.strategy.recovering():
            extra = training_inputs(model, ids, given["targets"])
            return logit_results(engine.strategy.call(partial(logits_of, model, ids, **extra)))

    def fast(given: Inputs, _: Stages) -> dict[str, Tensor]:
        with engine.fast_path.active(any_length, compiled=False), engine.accelerator.autocast():
            return logits(given)

    with _without_zeros(engine.objective), engine.evaluating():
        selfcheck.check(
            "a validation",
            model,
            (len(small["input_ids"]), _size_class(small), any_length, *_facts(engine)),
            lambda: [Trial(partial(fast, given), partial(logits, given)) for given in (small, other)],
            group=engine.group,
        )


def _facts(engine: Engine) -> tuple[object, ...]:
    return engine.accelerator.dtype, type(engine.strategy).__name__


def _few_rows(inputs: Inputs, parameters: int) -> tuple[Inputs, Inputs]:
    """Return `inputs` with targets in one or two rows only, and those rows alone. Both have the same summed loss."""
    ids, targets = inputs["input_ids"], inputs["targets"]
    if "weights" in inputs:  # diffusion: a token sees the whole row, and some rows have few targets
        first = min(len(ids) - 1, 1)  # a fault in indexing the batch would spare row 0
        rows, length = first + (targets[first:] != IGNORE).sum(1).argmax(0, keepdim=True), ids.shape[1]
    else:  # the reference takes the rows' beginnings, whose own targets may all be masked
        rows, targets = torch.tensor(sorted({0, len(ids) - 1}), device=ids.device), ids.roll(-1, dims=1)
        length = max(SHORTEST, int(min(LONGEST, WEIGHTS_TIMES_TOKENS / parameters, ids.numel() / 8)))
    kept = torch.full_like(targets, IGNORE)
    kept[rows, :length] = targets[rows, :length]
    padded = inputs | {"targets": kept}
    return padded, {name: tensor[rows, :length] for name, tensor in padded.items()}


def _gradients(
    engine: Engine,
    inputs: Inputs,
    training: bool,
    lean: bool,
    scale: float | None = None,
    compiled: bool = False,
) -> dict[str, Tensor]:
    """Return the loss, and a sketch of the gradients for each kind of weight, over all layers.

    Args:
        engine: Has the objective.
        inputs: The objective's arguments.
        training: Its mode. `nn.Dropout` is off in both.
        lean: Keep only one layer's activations at a time.
        scale: The loss scale of a pass in the job's precision. None for the reference.
        compiled: Whether the layers are compiled, and have their dropout turned off already.
    """
    objective, strategy = engine.objective, engine.strategy
    trained = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
    objective.zero_grad()
    for module in objective.train(training).modules():
        if isinstance(module, nn.Dropout) and not compiled:
            module.eval()
    if balances_experts(objective):
        objective.model.training = False  # which leaves out that loss: it is no sum over the rows
    with ExitStack() as stack:
        stack.callback(objective.zero_grad)
        stack.enter_context(strategy.recovering())
        for layer in set(layers_of(objective)) if lean else ():
            stack.enter_context(replace_forward(layer, partial(selfcheck.recomputed, layer.forward)))
        with engine.accelerator.autocast() if scale else nullcontext():
            # A custom loss need not be a sum over the targets.
            loss = (strategy.cross_entropy if has_custom_loss(objective) else objective)(**inputs)
        sketches, factor = defaultdict(list), scale or 1.0
        for name, gradient in zip(
            trained, strategy.gradients(loss * factor, [*trained.values()]), strict=True
        ):
            if gradient is not None:
                sketches[_kind(name, gradient)].append(
                    sketch(torch.atleast_2d(local_part(gradient))) / factor
                )
    # Beside the count of targets, the error of a loss near 0 is small.
    count = (inputs["targets"] != IGNORE).sum().float()
    results = {f"the gradient of {kind}": torch.cat(parts) for kind, parts in sketches.items()}
    return {"the loss": torch.stack([loss.detach().float(), count]), **results}


def _kind(name: str, weight: Tensor) -> str:
    """Name a matrix without its layer's number. All vectors are one kind: some biases have only noise as gradient."""
    return re.sub(r"^.*?\.\d+\.|\.\d+|^model\.|\.weight$", "", name) if weight.ndim > 1 else "the vectors"


@contextmanager
def _without_zeros(objective: nn.Module) -> Iterator[None]:
    """Fill each trained matrix of zeros with noise inside the block.

    A new model's head or an adapter's B may be zero, and would hide every fault in the layers below it.
    """
    matrices = [local_part(w.detach()) for w in objective.parameters() if w.requires_grad and w.ndim > 1]
    in_use = torch.stack([matrix.any() for matrix in matrices]).tolist() if matrices else []
    zeros = [matrix for matrix, used in zip(matrices, in_use, strict=True) if not used]
    try:
        for seed, matrix in enumerate(zeros):
            generator = torch.Generator(matrix.device).manual_seed(seed)
            matrix.normal_(std=max(matrix.shape) ** -0.5, generator=generator)
        yield
    finally:
        for matrix in zeros:
            matrix.zero_()
