"""CPU tensors that report `cuda:0`, because their storage has a tag. `Device` gives them CUDA's rules."""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pretend_gpu import arithmetic

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
READS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
    "equal",
    "allclose",
}
READS |= {"nonzero", "argwhere", "masked_select", "bincount", "unique", "unique_consecutive"}
ANY_DEVICES = {"_has_compatible_shallow_copy_type", "__set__", "backward", "grad", "is_set_to", "expand_as"}
ANY_DEVICES |= {"view_as", "__deepcopy__", "__reduce_ex__"}
_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
as_they_are = torch._C.DisableTorchFunction


class GpuGenerator(torch.Generator):
    device = GPU


def storage_of(tensor):
    try:
        with as_they_are():
            return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None


def on_gpu(tensor):
    return getattr(storage_of(tensor), "on_gpu", False)


def tag(result):
    for tensor in tensors_in(result):
        if (storage := storage_of(tensor)) is not None and storage.device.type == "cpu":
            storage.on_gpu = True
    return result


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [tensor for each in value if not isinstance(each, int | float) for tensor in tensors_in(each)]


def names_gpu(device):
    return device is not None and (type(device) is int or torch.device(device).type == "cuda")


def caller():
    """The innermost line outside torch and this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


class Device(TorchFunctionMode):
    """Raises as CUDA does on mixed devices, and on a wait during a capture. Counts the waits by line."""

    def __init__(self, hip):
        super().__init__()
        self.waits, self.counts = Counter(), Counter()
        self.capturing = None  # the graph
        self.in_backward = False
        self.attention_faults = [arithmetic.read_values_with_the_keys_stride] if hip else []

    def wait(self, cause):
        if self.capturing is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing ({cause} at {caller()})")
        self.waits[f"{caller()} {cause}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if name == "get_device" and on_gpu(args[0]):
            return 0
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cuda", "cpu", "type_as") and isinstance(args[0], Tensor):
            return self._move(name, args, kwargs)

        tensors, device = tensors_in((args, kwargs)), kwargs.get("device")
        resident = [tensor for tensor in tensors if on_gpu(tensor)]
        to_gpu = bool(resident) if device is None else names_gpu(device)
        if names_gpu(device):
            kwargs["device"] = CPU
        generator = kwargs.get("generator")
        if (
            generator
            and isinstance(generator, GpuGenerator) != to_gpu
            and not any(x.is_meta for x in tensors)
        ):
            raise RuntimeError(f"Expected a generator of the tensor's device at {caller()}")
        if not (resident or to_gpu):
            return function(*args, **kwargs)

        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name in READS or (name == "where" and len(args) == 1):
            self.wait(name)
        if to_gpu and (name in ("tensor", "new_tensor") or (name == "as_tensor" and not resident)):
            self.wait("host to device")
            return tag(function(*args, **kwargs).clone())
        on_host = [x for x in tensors if x.ndim and not on_gpu(x) and not x.is_meta]
        if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):
            on_host = self._index(name, args, on_host)
        elif name == "__getitem__" and not any(x.ndim for x in resident):
            self.wait("index")
            return function(*args)
        elif name == "copy_" or (name == "__setitem__" and not tensors_in(args[1])):
            if on_host and not kwargs.get("non_blocking"):
                self.wait("copy")
            return function(*args, **kwargs)
        if self.in_backward:  # autograd makes its gradients in C++, without the tag
            tag(on_host)
        elif on_host and resident and name not in ANY_DEVICES and device is None:
            raise RuntimeError(f"Expected all tensors to be on the same device ({name} at {caller()})")

        if name == "scaled_dot_product_attention":
            return tag(arithmetic.attention(self, function, *args, **kwargs))
        if name in arithmetic.PRODUCTS:
            return tag(arithmetic.product(function, args, kwargs))
        result = function(*args, **kwargs)
        return tag(result) if to_gpu or name in ("__set__", "__deepcopy__") else result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and on_gpu(tensor):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        return tag(getter(tensor)) if name in ("grad", "_grad") and on_gpu(tensor) else getter(tensor)

    def _index(self, name, args, on_host):
        """Count the wait that indexing may need, and return the host's tensors that it does not accept."""
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        gathering = [index for index in indices if isinstance(index, list | Tensor)]
        if any(
            isinstance(i, list) or i.dtype == torch.bool or not i.ndim or not on_gpu(i) for i in gathering
        ):
            self.wait("index")
        return [x for x in on_host if gathering and name == "__setitem__" and x is args[2]]

    def _move(self, name, args, kwargs):
        tensor, device, dtype = args[0], {"cuda": GPU, "cpu": CPU}.get(name), None
        for given in (*args[1:], kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(given, Tensor):
                device, dtype = GPU if on_gpu(given) else given.device, given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif isinstance(given, str | torch.device) or type(given) is int:
                device = given
        to_gpu = on_gpu(tensor) if device is None else names_gpu(device)
        crossing = to_gpu != on_gpu(tensor)
        if crossing and not (kwargs.get("non_blocking") or args[-1] is True):
            self.wait("host to device" if to_gpu else "device to host")
        layout = {key: kwargs[key] for key in ("memory_format",) if key in kwargs}
        moved = Tensor.to(
            tensor, CPU if to_gpu else device, dtype, copy=crossing or kwargs.get("copy", False), **layout
        )
        return tag(moved) if to_gpu else moved
