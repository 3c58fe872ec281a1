"""An objective over several processes: copied to each (DDP), or cut into parts (FSDP2)."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from forge_lab.errors import ForgeError
from forge_lab.hardware.processes import Group, world_size
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.objectives import CrossEntropy


def build_device(settings: TrainSettings) -> torch.device:
    """Where to build a model for `fit`: the meta device under FSDP, and otherwise the CPU.

    `fit` shards a model that is on the meta device first, and then calls its `fill_weights()`.
    """
    return torch.device("meta" if settings.parallel == "fsdp" and world_size() > 1 else "cpu")


class Replicated:
    """Each process holds the whole objective. Several of them average their gradients once a step."""

    def __init__(self, objective: CrossEntropy, accelerator: Accelerator, group: Group) -> None:
        self.objective, self.group = objective, group
        objective.to(accelerator.device)
        self._copies = None
        if group.size > 1:
            self._copies = DistributedDataParallel(
                objective,
                gradient_as_bucket_view=True,
                find_unused_parameters=getattr(objective.model, "skips_weights", False),
            )
        wrapped = self._copies or objective
        # Compiled for the first shape, and once more for all shapes if another ever comes.
        self.forward: Callable[..., Tensor] = torch.compile(wrapped) if accelerator.compile else wrapped

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        return self._copies.no_sync() if self._copies and not last else nullcontext()

    def after_validation(self) -> None:
        """Nothing was gathered."""

    def collect(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole tensors in the first process's main memory. The others get none."""
        if self.group.rank:
            return {}
        return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def spread(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """A weight's stored optimizer state, as this process holds it."""
        return tensor

    def model_saver(self) -> Callable[[Path], None]:
        """Every process asks for it, and the first calls it."""
        return self.objective.model.save_pretrained


class Sharded(Replicated):
    """Each process holds a part of every weight, gradient and moment. A block is gathered while it computes.

    It is gathered whole and in its own precision, so a ternary layer finds the scale that it would find alone.
    """

    def __init__(self, objective: CrossEntropy, accelerator: Accelerator, group: Group) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if not all(weight.is_floating_point() for weight in objective.parameters()):
            raise ForgeError("fsdp cannot cut quantised weights. Set parallel to ddp, or turn use_4bit off.")
        if accelerator.device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
            raise ForgeError(
                f"torch {torch.__version__} shards on GPUs only. Set parallel to ddp, or upgrade."
            )
        if len({weight.dtype for weight in objective.parameters()}) > 1 and torch.__version__ < "2.8":
            raise ForgeError(
                f"torch {torch.__version__} cannot shard an fp32 adapter beside a 16-bit base. "
                "Set parallel to ddp or dtype to fp32, or upgrade."
            )
        self.objective, self.group, self._copies = objective, group, None
        self._mesh = init_device_mesh(accelerator.device.type, (group.size,))
        for block in _blocks(objective):  # which moves it to the device, so the model is never there whole
            if accelerator.compile:
                block.compile()
            fully_shard(block, mesh=self._mesh)
        self._root, self.forward = fully_shard(objective, mesh=self._mesh), objective  # it works in place

    def after_validation(self) -> None:
        self._root.reshard()  # no backward pass has done it

    def collect(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        collected: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            collected |= super().collect({name: whole(tensor)})
        return collected

    def spread(self, tensor: Tensor, weight: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, self._mesh, weight.placements) if tensor.ndim else tensor  # type: ignore[attr-defined]

    def model_saver(self) -> Callable[[Path], None]:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        gathered = get_model_state_dict(self.objective, options=options)

        def save(folder: Path) -> None:
            saving = _Saving(self.objective)
            weights: dict[str, Tensor] = {
                name: nn.Parameter(gathered[name], weight.requires_grad)  # type: ignore[arg-type]
                for name, weight in saving.named_parameters()
            }
            torch.func.functional_call(saving, weights, folder)

        return save


class _Saving(nn.Module):
    """Lets `functional_call` lend the model its gathered weights for as long as it saves itself."""

    def __init__(self, objective: CrossEntropy) -> None:
        super().__init__()
        self.model = objective.model

    def forward(self, folder: Path) -> None:
        self.model.save_pretrained(folder)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The layers of each stack, such as a student's and a teacher's."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)
