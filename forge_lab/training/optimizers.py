"""The learning-rate schedule, and the optimizers: AdamW, Muon, or a user's own."""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab import hardware
from forge_lab.errors import ForgeError
from forge_lab.settings import TrainSettings
from forge_lab.training.objectives import CrossEntropy

logger = logging.getLogger(__name__)
OptimizerFactory = Callable[[Any], torch.optim.Optimizer]  # from the model to its optimizer
# Keller Jordan's quintic Newton-Schulz iteration. The coefficients and the step count are torch.optim.Muon's.
_QUINTICS = 5 * ((3.4445, -4.775, 2.0315),)
# Each is the quintic nearest to 1 on what the last leaves of [0.005, 1], with a margin of 2% for rounding, as in
# Polar Express. The third is then scaled by 0.9, so that real updates are as large as those of `_QUINTICS`.
_QUICK_QUINTICS = ((8.14, -23.0368, 16.3967), (3.8518, -2.764, 0.5084), (2.8427, -2.0553, 0.4119))
STACK_ELEMENTS = 2**26  # the most in one stack, so that a large model needs little temporary memory


def learning_rate(step: int, settings: TrainSettings) -> float:
    """Return the learning rate of `step`, counted from 1: a linear warm-up, then a cosine or WSD decay.

    After `schedule_steps` it stays at `min_lr`.
    """
    planned = settings.planned()
    warmup, length = planned["warmup_steps"], planned["schedule_steps"]
    if step <= warmup:
        return settings.max_lr * step / warmup
    progress = min((step - warmup) / (length - warmup), 1.0)
    if settings.schedule == "cosine":
        height = (1 + math.cos(math.pi * progress)) / 2
    else:
        height = min((1 - progress) / settings.decay_share, 1.0)
    return settings.min_lr + (settings.max_lr - settings.min_lr) * height


def build_optimizer(module: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Return fused AdamW, with Muon for the matrices inside the layers if the settings ask for it.

    Matrices decay, but not norms, biases or embeddings (nor a head tied to one). Each group's `lr` is its peak
    rate, which the engine scales by the schedule.
    """
    tables = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
    gains = {layer.weight for layer in module.modules() if isinstance(layer, nn.RMSNorm | nn.LayerNorm)}
    for_muon = layer_matrices(module) if settings.optimizer == "muon" else set()
    embeddings, norms, hidden, matrices, vectors = [], [], [], [], []
    for weight in module.parameters():
        if not weight.requires_grad:
            continue
        if weight in tables:
            embeddings.append(weight)
        elif weight in for_muon:
            hidden.append(weight)
        elif weight.ndim > 1:
            matrices.append(weight)
        elif weight in gains:
            norms.append(weight)
        else:
            vectors.append(weight)
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
        {"params": embeddings, "weight_decay": 0.0, "lr": settings.embedding_lr or settings.max_lr},
        {"params": norms, "weight_decay": 0.0, "lr": settings.norm_lr or settings.max_lr},
    ]
    betas = (settings.adam_beta1, settings.adam_beta2)
    adamw = torch.optim.AdamW(groups, lr=settings.max_lr, betas=betas, fused=True)
    if hidden:
        momentum = settings.planned()["muon_momentum"]
        muon = Muon(hidden, settings.max_lr, settings.weight_decay, momentum, quick=settings.quick_muon)
        return _Combined(adamw, muon)
    if settings.optimizer == "muon":
        logger.info("Muon takes the matrices inside an nn.ModuleList, and found none. AdamW trains all.")
    return adamw


def build_custom_optimizer(factory: OptimizerFactory, objective: CrossEntropy) -> torch.optim.Optimizer:
    """Build a user's optimizer, and check that the loop can drive it."""
    example = "such as `lambda model: torch.optim.SGD(model.parameters(), lr=0.1)`"
    takes_model = callable(factory) and next(iter(inspect.signature(factory).parameters), None) != "params"
    optimizer = factory(objective.model) if takes_model else None  # torch's classes take `params`
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ForgeError(f"optimizer must be a function from the model to a torch optimizer, {example}.")
    name, groups = type(optimizer).__name__, optimizer.param_groups
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ForgeError(f"{name} needs a closure to compute the loss again, which fit does not give.")
    if any(group.get("lr") is None for group in groups):
        raise ForgeError(f"The schedule scales each group's lr, and a group of {name} has none. Give it one.")
    held = {weight for group in groups for weight in group["params"]}
    if held - set(objective.parameters()):
        raise ForgeError(
            f"{name} holds weights of another model. Use the function's own argument, {example}."
        )
    if missing := [key for key, w in objective.named_parameters() if w.requires_grad and w not in held]:
        logger.warning(
            "%s is not given %d of the weights, such as %s. They will not train.",
            name,
            len(missing),
            missing[0],
        )
    return optimizer


def layer_matrices(module: nn.Module) -> set[nn.Parameter]:
    """Return the weights that Muon takes."""
    stacks = (part for part in module.modules() if isinstance(part, nn.ModuleList))
    return {weight for stack in stacks for weight in stack.parameters() if weight.ndim == 2}


class _Combined(torch.optim.Optimizer):
    """Several optimizers, each with its own parameters, that share one `param_groups`, `state` and `step`."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts

    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part in self._parts:  # assigned at each step, because `load_state_dict` replaces both
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
            part.step()


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal before it is applied.

    It has the arithmetic and the state of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, in fewer kernels.
    Matrices of one shape are stacked and updated together. An update is as large as AdamW's would be, so one
    learning rate serves both. Under FSDP2 each rank keeps its shard of the momentum and gathers the updates.

    Args:
        weights: Matrices, all on one device.
        lr: The learning rate.
        weight_decay: Decoupled decay, as in AdamW.
        momentum: The share of the running mean of gradients that each step keeps.
        dtype: The precision of the orthogonalisation. None takes `fast_dtype`.
        quick: Orthogonalise more coarsely than torch does, in 60% of the arithmetic.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: float,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        dtype: torch.dtype | None = None,
        quick: bool = False,
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype or fast_dtype(self.param_groups[0]["params"][0].device)
        self.quick = quick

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
        if sharded:
            updates = _orthogonalise_shards(nesterov, weights[0], self.quick)
        else:
            updates = orthogonalise(nesterov, self.quick)
        # The fused foreach kernels need the weights' dtype and strides.
        updates = updates.to(shards[0].dtype, memory_format=torch.contiguous_format).contiguous()
        torch._foreach_mul_(shards, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(shards, updates.unbind(), alpha=-group["lr"] * 0.2 * max(weights[0].shape) ** 0.5)


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 if the device multiplies it natively, and else fp32: emulated bf16 is many times slower."""
    native = torch.cpu._is_avx512_bf16_supported() if device.type == "cpu" else hardware.supports_bf16(device)
    return torch.bfloat16 if native else torch.float32


def orthogonalise(stack: Tensor, quick: bool = False) -> Tensor:
    """Move the singular values of each matrix in `stack` [matrices, rows, columns] close to 1."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if tall else stack  # so that the Gram matrix is the smaller of the two
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for number, (a, b, c) in enumerate(_QUICK_QUINTICS if quick else _QUINTICS):
        gram = x @ x.mT
        if quick and not number:  # a nearer start: by Gershgorin's theorem, no singular value then exceeds 1
            scales = gram.abs().sum(2, keepdim=True).clamp(min=1e-12).rsqrt()
            x, gram = x.mul_(scales), gram.mul_(scales).mul_(scales.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _stacks(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group matrices by shape, into lists of at most `STACK_ELEMENTS` elements or else of one matrix."""
    alike = defaultdict(list)
    for weight in weights:
        alike[weight.shape, weight.dtype, getattr(weight, "placements", None)].append(weight)
    for matrices in alike.values():
        count = max(STACK_ELEMENTS // matrices[0].numel(), 1)
        yield from (matrices[start : start + count] for start in range(0, len(matrices), count))


def _orthogonalise_shards(stack: Tensor, weight: Any, quick: bool) -> Tensor:
    """Gather a stack of shards that are split as the DTensor `weight` is, and return this rank's part."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, (rows, columns) = weight.device_mesh, weight.shape
    split = [Shard(each.dim + 1) if each.is_shard() else each for each in weight.placements]
    shape, stride = torch.Size([len(stack), rows, columns]), (rows * columns, columns, 1)
    gathered = DTensor.from_local(stack, mesh, split, shape=shape, stride=stride).full_tensor()
    result = DTensor.from_local(orthogonalise(gathered, quick), mesh, [Replicate()] * mesh.ndim)
    return result.redistribute(mesh, split).to_local()
