"""An objective on one or several ranks: replicated (DDP), or sharded (FSDP2)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from forge_lab.errors import ForgeError, first_line
from forge_lab.hardware.processes import Group, world_size
from forge_lab.models import as_model
from forge_lab.models.interface import saves_itself
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator, layers_of
from forge_lab.training.objectives import CrossEntropy, has_custom_loss

T = TypeVar("T")


def build_device(settings: TrainSettings) -> torch.device:
    """Return the device on which to build a model for `fit`: meta under FSDP, and otherwise the CPU.

    `fit` shards a model that is on the meta device first, and then calls its `fill_weights()`.
    """
    return torch.device("meta" if settings.parallel == "fsdp" and world_size() > 1 else "cpu")


class Replicated:
    """The strategy for one process or DDP: each rank holds the full objective, and gradients are averaged.

    `forward` computes the training loss, and `cross_entropy` the validation loss. The model takes the weights
    of `checkpoint`, if one is given.
    """

    def __init__(
        self, objective: CrossEntropy, accelerator: Accelerator, group: Group, checkpoint: Path | None
    ) -> None:
        if _is_meta(objective):
            raise ForgeError("The model is on the meta device, and has no weights. Build it on the CPU.")
        if checkpoint:
            as_model(objective.model).load_weights(checkpoint)
        self.objective, self.group = objective.to(accelerator.device), group
        self._ddp = None
        if group.size > 1:
            model = objective.model
            may_skip = not saves_itself(model) or as_model(model).skips_weights or has_custom_loss(objective)
            self._ddp = DistributedDataParallel(
                objective,
                gradient_as_bucket_view=True,
                find_unused_parameters=may_skip,
            )
        self.forward: Callable[..., Any] = self._ddp or objective
        self.cross_entropy = _cross_entropy_of(objective)

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        """Return the context for a micro-batch. DDP synchronises gradients only after the `last` of a step."""
        return self._ddp.no_sync() if self._ddp and not last else nullcontext()

    def call(self, function: Callable[[], T]) -> T:
        """Call a function that uses the objective's modules as a pass of the objective."""
        return function()

    def recovering(self) -> AbstractContextManager[None]:
        """Return the context for a pass that may raise an error, and then be tried in another way."""
        return nullcontext()

    def gradients(self, loss: Tensor, weights: list[nn.Parameter]) -> Sequence[Tensor | None]:
        """Return the gradients of a loss that did not come from `forward`, and so must not reach DDP's hooks."""
        if self._ddp:
            return torch.autograd.grad(loss, weights, allow_unused=True)
        loss.backward()  # FSDP computes them in no other way
        return [weight.grad for weight in weights]

    def evaluating(self) -> AbstractContextManager[None]:
        """Return the context for passes without a backward pass. Only FSDP has anything to do in it."""
        return nullcontext()

    def gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copy the full tensors to rank 0's main memory. Every rank calls it, and the others get {}."""
        gathered = {}
        for name, tensor in tensors.items():
            full = full_tensor(tensor.detach())
            if not self.group.rank:
                gathered[name] = full.to("cpu", memory_format=torch.contiguous_format, copy=True)
        return gathered

    def shard_like(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """Return this rank's part of a stored tensor of `weight`'s optimizer state."""
        return tensor.clone()

    def loading(self) -> AbstractContextManager[Any]:
        """Return a context in which `weight.copy_(tensor)` takes a full tensor, even if the weight is sharded."""
        return nullcontext()

    def save_pretrained(self, folder: Path) -> None:
        """Have the model save itself, on rank 0. Every rank calls it."""
        if not self.group.rank:
            as_model(self.objective.model).save_pretrained(folder)


class Sharded(Replicated):
    """The FSDP2 strategy: each rank holds a shard of every tensor, and a layer is gathered while it computes."""

    def __init__(
        self, objective: CrossEntropy, accelerator: Accelerator, group: Group, checkpoint: Path | None
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        _check_shardable(objective, accelerator)
        self.objective, self.group, self._ddp, self._accelerator = objective, group, None, accelerator
        unfilled = [module for module in objective.children() if _is_meta(module)]
        if checkpoint and objective.model not in unfilled:
            as_model(objective.model).load_weights(checkpoint)

        self._mesh = init_device_mesh(accelerator.device.type, (group.size,))
        # The inputs keep their types: RoPE's tables must stay in fp32.
        in_bf16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in dict.fromkeys(layers_of(objective)):
            use_bf16 = accelerator.dtype == torch.bfloat16 and _is_dense(layer)
            # This also moves the shard to the device, which never holds the full model.
            fully_shard(layer, mesh=self._mesh, mp_policy=in_bf16 if use_bf16 else MixedPrecisionPolicy())
        self._root: Any = fully_shard(objective, mesh=self._mesh)  # the objective itself, changed in place
        root: Any = objective
        root.validation_pass, root.any_pass = _cross_entropy_of(objective), super().call
        for name in ("validation_pass", "any_pass"):  # registered, so that FSDP gathers for them too
            register_fsdp_forward_method(objective, name)
        self.forward, self.cross_entropy = objective, root.validation_pass

        if unfilled:
            device = accelerator.device
            objective._apply(
                lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor
            )
        with torch.no_grad(), self.loading():
            for module in unfilled:
                if checkpoint and module is objective.model:
                    as_model(module).load_weights(checkpoint)
                else:
                    module.fill_weights()  # type: ignore[operator]

    def call(self, function: Callable[[], T]) -> T:
        return self._root.any_pass(function)

    @contextmanager
    def recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if hasattr(self._root, "reset_iter_state"):
                self._root.reset_iter_state()
            elif not isinstance(error, torch.OutOfMemoryError):
                raise ForgeError(
                    f"The check against fp32 failed ({first_line(error)}), and this torch's FSDP cannot try again. "
                    "Set compile to false, parallel to ddp, or FORGE_LAB_CHECK=never."
                ) from None
            raise

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._root.unshard()  # the embedding and the head, for a hook that calls the model itself
        # Layers that are gathered in bf16 cannot take the fp32 inputs that they would get without autocast.
        with self._accelerator.autocast() if self._accelerator.dtype == torch.bfloat16 else nullcontext():
            yield
        self._root.reshard()  # in training, the backward pass does this

    def shard_like(self, tensor: Tensor, weight: Tensor) -> Tensor:
        if tensor.shape != weight.shape:  # such as a count of steps
            return tensor.clone()
        with self.loading():
            return torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)

    def loading(self) -> AbstractContextManager[Any]:
        return _CopyOwnShard(self.group)

    def save_pretrained(self, folder: Path) -> None:
        """Gather an adapter's weights, or else all weights, on rank 0, and have the model save itself there."""
        saving, adapter_only = (
            _SaveAsForward(self.objective),
            hasattr(self.objective.model, "adapter_weights"),
        )
        weights = {name: w for name, w in saving.named_parameters() if w.requires_grad or not adapter_only}
        gathered: dict[str, Tensor] = {
            name: nn.Parameter(tensor, weights[name].requires_grad)
            for name, tensor in self.gather(weights).items()
        }
        if not self.group.rank:
            torch.func.functional_call(saving, gathered, folder)


class _CopyOwnShard(TorchFunctionMode):
    """A mode in which `sharded.copy_(full)` copies this rank's shard, so ordinary loading code works under FSDP."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.copy_ and is_sharded(args[0]) and not is_sharded(args[1]):
            shards = args[1].expand(args[0].shape).chunk(self._group.size)  # as FSDP2 cuts it
            if self._group.rank < len(shards):
                args[0].detach().to_local().copy_(shards[self._group.rank])
            return args[0]
        if function is torch.equal:
            args = [full_tensor(tensor) for tensor in args]
        return function(*args, **kwargs or {})


class _SaveAsForward(nn.Module):
    """Calls `save_pretrained` as its `forward`, so that `functional_call` can swap in the gathered weights."""

    def __init__(self, objective: CrossEntropy) -> None:
        super().__init__()
        self.model = objective.model

    def forward(self, folder: Path) -> None:
        as_model(self.model).save_pretrained(folder)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def full_tensor(tensor: Any) -> Tensor:
    """Gather a tensor if it is sharded, in which case every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_part(tensor: Any) -> Tensor:
    """Return this rank's shard of a tensor, or all of one that is not sharded."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def _cross_entropy_of(objective: Any) -> Callable[..., Tensor]:
    return (objective if isinstance(objective, CrossEntropy) else CrossEntropy(objective.model)).cross_entropy


def _is_meta(module: nn.Module) -> bool:
    return any(weight.is_meta for weight in module.parameters())


def _is_dense(layer: nn.Module) -> bool:
    """Return whether all of a layer's matrices belong to plain linear layers, which autocast rounds to bf16 anyway.

    Any other layer is gathered in fp32. A ternary one would otherwise round some weights to other codes.
    """
    return all(
        type(module) is nn.Linear or all(weight.ndim < 2 for weight in module.parameters(recurse=False))
        for module in layer.modules()
    )


def _check_shardable(objective: CrossEntropy, accelerator: Accelerator) -> None:
    if not all(weight.is_floating_point() for weight in objective.parameters()):
        raise ForgeError("fsdp cannot shard quantised weights. Set parallel to ddp, or turn use_4bit off.")
    if accelerator.device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise ForgeError(f"torch {torch.__version__} shards on GPUs only. Set parallel to ddp, or upgrade.")
    if len({weight.dtype for weight in objective.parameters()}) > 1 and torch.__version__ < "2.8":
        raise ForgeError(
            f"torch {torch.__version__} cannot shard an fp32 adapter beside a 16-bit base. "
            "Set parallel to ddp or dtype to fp32, or upgrade."
        )
    for module in objective.children():
        if _is_meta(module) and not hasattr(module, "fill_weights"):
            raise ForgeError(
                f"{type(module).__name__} is on the meta device and has no fill_weights(). Build it on the CPU."
            )
