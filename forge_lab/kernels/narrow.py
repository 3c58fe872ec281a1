"""fp32 weights that are held in bf16, the width in which most models are published, until something needs more.

Decoding reads every weight for each token, so half of the bytes take half of the time. The arithmetic stays in fp32.
"""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from forge_lab.kernels import cpu

# What can be asked of a narrow weight without its values.
_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "is_meta")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad", "grad_fn", "is_leaf")),
    *(Tensor.size, Tensor.dim, Tensor.numel, torch.numel, Tensor.__len__, Tensor.element_size),
    *(Tensor.is_floating_point, Tensor.requires_grad_),
}


class NarrowWeight(nn.Parameter):
    """An fp32 parameter whose values are stored in bf16, as `narrow_values`.

    `F.linear` and `F.embedding` read those, if no gradient is needed. Any other use first makes it an ordinary
    parameter, in place, so that training, editing, moving and saving a model work as they always do.
    """

    narrow_values: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The compiler cannot follow a tensor that changes its class.
        call = torch.compiler.disable(_call) if torch.compiler.is_compiling() else _call
        return call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Give a copy of the values to the calls that skip `__torch_function__`, such as `torch.func`'s."""
        if operator._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(
                "This weight is held in bf16. Call `model.float()` before changing it this way."
            )
        args, kwargs = tree_map_only(cls, lambda weight: weight.narrow_values.float(), (args, kwargs or {}))
        return operator(*args, **kwargs)

    def widen(self) -> None:
        # A tensor that inference mode made could never be trained.
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
            wide = nn.Parameter(self.narrow_values.float(), self.requires_grad)
            wide.grad = self.grad
        _swap(self, wide)
        wide.narrow_values = vars(self).pop("narrow_values")  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.widen()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.widen()
        return self.__reduce_ex__(protocol)


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _FACTS:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    if function in (F.linear, F.embedding) and (result := _read(function, *args, **kwargs)) is not None:
        return result
    for weight in tree_leaves((args, kwargs)):
        if isinstance(weight, NarrowWeight):
            weight.widen()
    result = function(*args, **kwargs)
    # `nn.Parameter(weight)` detaches it, and insists on getting the weight's own class back.
    if function is Tensor.detach and sys._getframe(2).f_code is nn.Parameter.__new__.__code__:
        return nn.Parameter(result, requires_grad=False)
    return result


def _read(
    function: Any, input: Tensor, weight: Any, bias: Tensor | None = None, **options: Any
) -> Tensor | None:
    """Return `F.linear` or `F.embedding` of a narrow weight, or None if it must be widened."""
    if not isinstance(weight, NarrowWeight) or (weight.requires_grad and torch.is_grad_enabled()):
        return None
    if function is F.embedding:
        return None if options.get("max_norm") else F.embedding(input, weight.narrow_values).float()
    product = cpu.linear(input.contiguous(), weight.narrow_values)
    return product if product is None or bias is None else product + bias


def stored_values(weight: Tensor) -> Tensor:
    """Return the tensor that holds a weight's values, without widening it."""
    return weight.narrow_values if isinstance(weight, NarrowWeight) else weight


def can_narrow(weight: Tensor) -> bool:
    is_matrix = type(weight) is nn.Parameter and weight.ndim == 2
    return is_matrix and weight.dtype == torch.float32 and weight.device.type == "cpu"


@torch.no_grad()
def narrow_linears(model: nn.Module) -> None:
    """Narrow the weight of each linear layer whose values are all bf16 numbers."""
    for layer in model.modules():
        if type(layer) is nn.Linear and can_narrow(layer.weight):
            values = layer.weight.bfloat16().contiguous()
            if torch.equal(values.float(), layer.weight):
                make_narrow(layer.weight, values)


def make_narrow(weight: Tensor, values: Tensor) -> None:
    """Make an fp32 parameter hold these bf16 `values`, in place, and free its own memory."""
    with torch.inference_mode(False):
        shell = Tensor._make_wrapper_subclass(
            NarrowWeight,
            values.shape,
            dtype=torch.float32,
            device=values.device,
            requires_grad=weight.requires_grad,
        )
    _guard_assignment()
    _swap(weight, shell)
    weight.narrow_values = values  # type: ignore[attr-defined]


@functools.cache
def _guard_assignment() -> torch.library.Library:
    """Refuse `other.data = weight`, which would share memory that does not exist. Only this check sees it."""

    def check(target: Tensor, source: Tensor) -> bool:
        if isinstance(source, NarrowWeight):
            raise RuntimeError(
                "This weight is held in bf16. Assign its `.data`, or call `model.float()` first."
            )
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "_has_compatible_shallow_copy_type", check, "PythonTLSSnapshot"
    )  # only for tensor subclasses
    return library


def _swap(a: Tensor, b: Tensor) -> None:
    """Exchange what two tensor objects are. Unlike `torch.utils.swap_tensors`, it works inside a call on them."""
    a.__class__, b.__class__ = type(b), type(a)
    torch._C._swap_tensor_impl(a, b)
