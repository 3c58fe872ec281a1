"""The LM head and the summed cross-entropy, a chunk of rows at a time, so that the full logits never exist.

The loss is a scalar, so a chunk's gradients are known, up to the upstream factor, as soon as its logits are.
They are computed in the forward pass, and no matmul is repeated. The matmuls are PyTorch's. The Triton kernel
turns a chunk's logits into its losses and their gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from forge_lab.kernels.switch import autocast_type, enabled, failures, operation

IGNORE = -100  # PyTorch's default `ignore_index`
CHUNK_LOGITS = 2**26
LARGE_CARD = 15e9  # bytes. On a GPU this large, fused chunks are 4 times as large: faster, for 0.8 GB more
CPU_CHUNK_LOGITS = 2**21  # small enough for the CPU's cache, and for the allocator to reuse
MIN_CHUNK_ROWS = 512  # each chunk adds to the head's whole gradient, so fewer rows would waste bandwidth

_compile: Callable[[Any], Any] | None = None


class Teacher(NamedTuple):
    """A frozen model's hidden states and head. Its prediction replaces the target for `share` of the gradient."""

    hidden: Tensor  # [rows, its width]
    head: Tensor | None  # [its vocabulary, its width]; None if `hidden` are the logits
    share: float | Tensor


@contextmanager
def compiling_chunks(compiler: Callable[[Any], Any]) -> Iterator[None]:
    """Have `compiler` fuse each chunk's softmax and gradient in this block, unless the Triton kernel does them."""
    global _compile
    before, _compile = _compile, compiler
    try:
        yield
    finally:
        _compile = before


def head_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    teacher: Teacher | None = None,
) -> Tensor:
    """Return the summed cross-entropy of the logits `hidden @ head.T`, in fp32.

    Args:
        hidden: [rows, width].
        head: [vocabulary, width].
        targets: [rows]: ids, or `IGNORE`.
        weights: [rows]: a constant factor on each row's loss.
        teacher: Changes the gradient to that of distillation. The value stays the cross-entropy.
    """
    triton = teacher is None and enabled("cross_entropy", hidden, head) and "cross_entropy" not in failures
    return _loss(hidden, head, targets, weights, triton, teacher)


def head_log_probs(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Return each row's log-probability of its target, [rows]. The arguments are those of `head_cross_entropy`."""
    return -_loss(hidden, head, targets, None, False, None, summed=False)


def reference(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute `head_cross_entropy` from the full logits."""
    return summed_cross_entropy(F.linear(hidden, head), targets, weights)


def kernel(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute `head_cross_entropy` with Triton, whether or not the kernel is switched on."""
    return _loss(hidden, head, targets, weights, True, None)


def summed_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """Sum the losses of logits [rows, vocabulary], in fp32. `targets` and `weights` are [rows]."""
    losses = F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="none")
    return losses.sum() if weights is None else (losses * weights).sum()


def _loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    triton: bool,
    teacher: Teacher | None,
    summed: bool = True,
) -> Tensor:
    """Give ignored rows a weight of 0, and run the chunks, with gradients if autograd needs them."""
    dtype = autocast_type(head) or hidden.dtype
    counted = (targets != IGNORE).float()
    weights = counted if weights is None else counted * weights.float()
    hidden, targets = hidden.to(dtype), torch.where(targets == IGNORE, 0, targets)
    if not (torch.is_grad_enabled() and (hidden.requires_grad or head.requires_grad)):
        losses = _loss_in_chunks(hidden, head, targets, weights, triton, None, (False, False))[0]
        return losses.sum() if summed else losses
    needs_grad = (hidden.requires_grad, head.requires_grad)
    return _ChunkedLoss.apply(hidden, head, targets, weights, triton, teacher, needs_grad, summed)


def _loss_in_chunks(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    triton: bool,
    teacher: Teacher | None,
    needs_grad: tuple[bool, bool],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return each row's loss, and their sum's gradients of `hidden` and `head` if `needs_grad` asks for them."""
    compiler = None if torch.compiler.is_compiling() else _compile
    most = _chunk_logits(hidden.device, fused=triton or compiler is not None)
    rows = MIN_CHUNK_ROWS * max(most // len(head) // MIN_CHUNK_ROWS, 1)  # a multiple fills the matmuls' tiles
    teacher = teacher if any(needs_grad) else None
    per_row: Any = _row_losses if teacher is None else _distilled_row_losses
    per_row = _row_losses_kernel if triton else per_row if compiler is None else compiler(per_row)
    if teacher is not None:
        teacher_chunks = iter(teacher.hidden.to(hidden.dtype).split(rows))
        teacher_head = None if teacher.head is None else teacher.head.to(hidden.dtype)
    matrix = head.to(hidden.dtype)
    losses, grad_hidden, grad_head = [], [], None
    for x, target, weight in zip(hidden.split(rows), targets.split(rows), weights.split(rows), strict=True):
        if teacher is None:
            loss, *grad_logits = per_row(x @ matrix.T, target, weight, any(needs_grad))
        else:
            taught = next(teacher_chunks)
            taught = taught if teacher_head is None else taught @ teacher_head.T
            loss, *grad_logits = per_row(x @ matrix.T, target, weight, taught, teacher.share)
            del taught
        losses.append(loss)
        if needs_grad[0]:
            grad_hidden.append(grad_logits[0] @ matrix)
        if needs_grad[1]:
            part = grad_logits[0].T @ x
            exact = torch.promote_types(part.dtype, torch.float32)
            grad_head = part.to(exact) if grad_head is None else grad_head.add_(part)
        del grad_logits  # before the next chunk's are allocated
    return torch.cat(losses), torch.cat(grad_hidden) if needs_grad[0] else None, grad_head


def _chunk_logits(device: torch.device, fused: bool) -> int:
    """Return how many logits a chunk may hold. Unless its work is `fused`, it also needs copies in fp32."""
    if torch.compiler.is_compiling():  # the loop over the chunks is unrolled, so there must be few
        return CHUNK_LOGITS
    if device.type != "cuda":
        return min(CHUNK_LOGITS, CPU_CHUNK_LOGITS)
    large = fused and torch.cuda.get_device_properties(device).total_memory >= LARGE_CARD
    return CHUNK_LOGITS * (4 if large else 1)


def _row_losses(logits: Tensor, targets: Tensor, weights: Tensor, gradient: bool) -> list[Tensor]:
    """Return each row's weighted loss, [rows], and if asked for its gradient, [rows, vocabulary]."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    targets, weights = targets[:, None], weights[:, None]
    chosen = log_probs.gather(1, targets)
    losses = torch.where(weights == 0, 0, -chosen * weights).flatten()
    if not gradient:
        return [losses]
    if torch.compiler.is_compiling():  # a comparison is fused into the pass, and a scatter is not
        hit = torch.arange(logits.shape[1], device=logits.device) == targets
        return [losses, ((log_probs.exp() - hit.float()) * weights).to(logits.dtype)]
    return [losses, log_probs.exp_().scatter_(1, targets, chosen.expm1()).mul_(weights).to(logits.dtype)]


def _distilled_row_losses(
    logits: Tensor, targets: Tensor, weights: Tensor, teacher_logits: Tensor, share: float | Tensor
) -> list[Tensor]:
    """Return each row's weighted cross-entropy, and its gradient towards a mixture of the target and the teacher."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    targets, weights = targets[:, None], weights[:, None]
    losses = torch.where(weights == 0, 0, -log_probs.gather(1, targets) * weights).flatten()
    hit = torch.arange(logits.shape[1], device=logits.device) == targets
    mixture = teacher_probabilities(teacher_logits, logits.shape[1]).mul_(share).add_(hit * (1 - share))
    return [losses, log_probs.exp_().sub_(mixture).mul_(weights).to(logits.dtype)]


def teacher_probabilities(logits: Tensor, size: int) -> Tensor:
    """Return the softmax of logits [rows, vocabulary] over `size` ids. The two differ if an embedding is padded."""
    probabilities = logits[:, :size].softmax(-1, dtype=torch.float32)
    return F.pad(probabilities, (0, size - logits.shape[1])) if size > logits.shape[1] else probabilities


def _test_rows(logits: Tensor, _targets: Tensor, _weights: Tensor, gradient: bool) -> tuple[Any, ...]:
    """Return a few random rows of this width and dtype, for the kernel's first-use check.

    A real chunk would need gigabytes of fp32 copies, and after a head of zeros its logits would prove little.
    """
    rows, width, generator = 16, logits.shape[1], torch.Generator().manual_seed(0)
    random = 4 * torch.randn(rows, width, generator=generator, device="cpu")
    targets = torch.randint(width, (rows,), generator=generator, device="cpu")
    weights = torch.linspace(0, 2, rows, dtype=torch.float32, device=logits.device)
    return random.to(logits), targets.to(logits.device), weights, gradient


_row_losses_kernel = operation("cross_entropy", "cross_entropy.rows", test_inputs=_test_rows)(_row_losses)


class _ChunkedLoss(torch.autograd.Function):
    """The chunked loss, which computes its gradients in the forward pass.

    In fp16 they are deferred to the backward pass, because without the loss scale they would underflow. So
    they are if the head trains and the rows' losses are not `summed`, since each row then has its own upstream factor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        triton: bool,
        teacher: Teacher | None,
        needs_grad: tuple[bool, bool],
        summed: bool,
    ) -> Tensor:
        ctx.deferred = hidden.dtype == torch.float16 or (needs_grad[1] and not summed)
        ctx.triton, ctx.needs_grad = triton, needs_grad
        ctx.teacher = teacher if ctx.deferred else None
        now = (False, False) if ctx.deferred else needs_grad
        loss, *gradients = _loss_in_chunks(hidden, head, targets, weights, triton, teacher, now)
        ctx.save_for_backward(*((hidden, head, targets, weights) if ctx.deferred else gradients))
        return loss.sum() if summed else loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.deferred:
            hidden, head, targets, weights = ctx.saved_tensors
            _, grad_hidden, grad_head = _loss_in_chunks(
                hidden, head, targets, weights * upstream, ctx.triton, ctx.teacher, ctx.needs_grad
            )
        else:
            factor = upstream.reshape(-1, 1)  # as a scalar it would be rounded to bf16
            grad_hidden, grad_head = (
                None if saved is None else saved * factor for saved in ctx.saved_tensors
            )
        return grad_hidden, grad_head, None, None, None, None, None, None
