"""Muon: momentum, with each matrix's update made nearly orthogonal before it is applied."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from forge_lab import hardware

# Keller Jordan's quintic Newton-Schulz iteration. The coefficients and the step count are torch.optim.Muon's.
_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS = 5
STACK_ELEMENTS = 2**26  # the most in one stack, so that a large model needs little temporary memory


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 if the device multiplies it natively, and else fp32: emulated bf16 is many times slower."""
    native = torch.cpu._is_avx512_bf16_supported() if device.type == "cpu" else hardware.supports_bf16(device)
    return torch.bfloat16 if native else torch.float32


def orthogonalise(stack: Tensor) -> Tensor:
    """Move the singular values of each matrix in `stack` [matrices, rows, columns] close to 1."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if tall else stack  # so that the Gram matrix is the smaller of the two
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """The arithmetic and the state of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, in fewer kernels.

    Matrices of one shape are stacked and updated together. An update is as large as AdamW's would be, so one
    learning rate serves both. Under FSDP2 each rank keeps its shard of the momentum and gathers the updates.

    Args:
        weights: Matrices, all on one device.
        lr: The learning rate.
        weight_decay: Decoupled decay, as in AdamW.
        momentum: The share of the running mean of gradients that each step keeps.
        dtype: The precision of the orthogonalisation. None takes `fast_dtype`.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: float,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype or fast_dtype(self.param_groups[0]["params"][0].device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in _stacks(weight for weight in group["params"] if weight.grad is not None):
                self._update(weights, group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        sharded = hasattr(weights[0], "placements")  # a DTensor, of which this rank holds some rows
        shards, grads, buffers = (
            [tensor.to_local() if sharded else tensor for tensor in tensors]
            for tensors in (
                weights,
                [weight.grad for weight in weights],
                [self.state[weight]["momentum_buffer"] for weight in weights],
            )
        )
        torch._foreach_lerp_(buffers, grads, 1 - group["momentum"])
        nesterov = torch.stack(torch._foreach_lerp(grads, buffers, group["momentum"])).to(self.dtype)
        updates = _orthogonalise_shards(nesterov, weights[0]) if sharded else orthogonalise(nesterov)
        # The fused foreach kernels need the weights' dtype and strides.
        updates = updates.to(shards[0].dtype, memory_format=torch.contiguous_format).contiguous()
        torch._foreach_mul_(shards, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(shards, updates.unbind(), alpha=-group["lr"] * 0.2 * max(weights[0].shape) ** 0.5)


def _stacks(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group matrices by shape, into lists of at most `STACK_ELEMENTS` elements or else of one matrix."""
    alike = defaultdict(list)
    for weight in weights:
        alike[weight.shape, weight.dtype, getattr(weight, "placements", None)].append(weight)
    for matrices in alike.values():
        count = max(STACK_ELEMENTS // matrices[0].numel(), 1)
        yield from (matrices[start : start + count] for start in range(0, len(matrices), count))


def _orthogonalise_shards(stack: Tensor, weight: Any) -> Tensor:
    """Gather a stack of shards that are split as the DTensor `weight` is, and return this rank's part."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, (rows, columns) = weight.device_mesh, weight.shape
    split = [Shard(each.dim + 1) if each.is_shard() else each for each in weight.placements]
    shape, stride = torch.Size([len(stack), rows, columns]), (rows * columns, columns, 1)
    gathered = DTensor.from_local(stack, mesh, split, shape=shape, stride=stride).full_tensor()
    result = DTensor.from_local(orthogonalise(gathered), mesh, [Replicate()] * mesh.ndim)
    return result.redistribute(mesh, split).to_local()
