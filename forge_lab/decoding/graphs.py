"""Replay a pass as a CUDA or HIP graph, which saves launching its kernels one by one."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forge_lab.errors import first_line
from forge_lab.kernels.timing import new_graph, recording

logger = logging.getLogger(__name__)
EAGER_CALLS = 4  # a capture costs several passes, so it waits until a shape has lasted this many calls
# Operators that wait for the GPU, because Python gets their result or its shape depends on values.
_WAITING = frozenset(
    {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "nonzero_numpy", "argwhere"}
    | {"masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"}
)


class Replayed:
    """A function of tensors that is replayed as a graph once its input shapes have been the same for a few calls.

    The function must not wait for the device, and running it twice must do what running it once does.
    A result is valid until the next call. `foreign` lists modules inside it that are not known to keep
    these rules: the last two ordinary calls are then watched, and if they break one, `refusal` says which.
    """

    failed: ClassVar[bool] = False  # after one failure on our own modules, this process captures no more

    def __init__(self, function: Callable[..., Tensor], foreign: Sequence[nn.Module] = ()) -> None:
        self._foreign = foreign
        self._operators: list[Any] = []
        self.trusted = not foreign
        self.refusal: str | None = None
        self.restart(function)

    def restart(self, function: Callable[..., Tensor]) -> None:
        """Drop the graph, and go on with another function that does the same work."""
        self._function = function
        self._shapes: list[torch.Size] = []
        self._calls = 0
        self._replay: Callable[..., Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self.refusal:
            return self._function(*inputs)
        if (shapes := [tensor.shape for tensor in inputs]) != self._shapes:
            self._shapes, self._calls, self._replay = shapes, 0, None
        self._calls += 1
        if not self.trusted and self._calls in (EAGER_CALLS - 1, EAGER_CALLS):
            return self._watched(inputs)
        if self._replay is None and self._calls > EAGER_CALLS and not Replayed.failed:
            try:
                self._replay = capture(self._function, inputs)
            except FloatingPointError:  # caused by the model's values, so try again later
                self._calls = 0
            except (
                RuntimeError,
                AssertionError,
                ValueError,
            ) as error:  # the last two mean that there is no GPU
                if self._foreign:
                    self._refuse(f"could not be captured ({first_line(error)})")
                else:
                    Replayed.failed = True
                    logger.warning(
                        "Graphs do not work here (%s), so decoding does without.", first_line(error)
                    )
        return (self._replay or self._function)(*inputs)

    def _watched(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """Make an eager call, and set `refusal` if it does something that a replay would not repeat."""
        facts, tensors = _state(self._foreign)
        copies = [tensor.clone() for tensor in tensors]
        with _Watcher() as watcher:
            output = self._function(*inputs)
        unchanged = all(torch.equal(tensor, old) for tensor, old in zip(tensors, copies, strict=True))
        if watcher.waited:
            self._refuse(f"waits for the GPU ({watcher.waited})")
        elif not unchanged or facts != _state(self._foreign)[0]:
            self._refuse("changes a module's attributes")
        elif self._calls == EAGER_CALLS and watcher.operators != self._operators:
            self._refuse("runs other operators than the one before")
        self._operators, self.trusted = watcher.operators, self._calls == EAGER_CALLS and not self.refusal
        return output

    def _refuse(self, reason: str) -> None:
        self.refusal, self.trusted = reason, False
        names = ", ".join(sorted({type(module).__name__ for module in self._foreign}))
        warn_once(f"Decoding is not replayed as a graph: with {names} in the model, a pass {reason}.")


class _Watcher(TorchDispatchMode):
    """A dispatch mode that records each operator with its arguments, and the first that would wait for a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.waited: str | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name, given = operator.overloadpacket.__name__, tree_leaves((args, kwargs))
        tensors = [x for x in (*given, *tree_leaves(result)) if isinstance(x, Tensor) and x.ndim]
        selects = name == "index" and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if name in _WAITING or selects or len({tensor.device.type for tensor in tensors}) > 1:
            self.waited = self.waited or name
        self.operators.append((operator, [x.shape if isinstance(x, Tensor) else x for x in given]))
        return result


def _state(modules: Sequence[nn.Module]) -> tuple[list[Any], list[Tensor]]:
    """Return a comparable snapshot of the modules' attributes, and their tensors other than parameters."""
    own = [(vars(module) | {"_parameters": None, "_modules": None}) for module in modules]
    values = tree_leaves([list(attributes.values()) for attributes in own])
    facts = [value if isinstance(value, int | float | str) else id(value) for value in values]
    return facts, [value for value in values if isinstance(value, Tensor)]


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def capture(function: Callable[..., Tensor], example: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    """Capture the function as a graph, check one replay against an eager call, and return the replaying function."""
    held = [tensor.clone() for tensor in example]
    device = example[0].device
    graph, stream = new_graph(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):  # the outer context restores the stream even if the capture fails
        expected = function(*held).float()  # also lets the libraries set up their memory for this stream
        if not expected.isfinite().all():
            raise FloatingPointError("its results are not finite, so a replay cannot be checked")
        with recording(graph, stream):
            output = function(*held)
    torch.cuda.current_stream(device).wait_stream(stream)

    def replay(*inputs: Tensor) -> Tensor:
        for target, tensor in zip(held, inputs, strict=True):
            target.copy_(tensor)
        graph.replay()
        return output

    output.fill_(torch.nan)  # or an empty graph would pass
    if not (replay(*example).float() - expected).norm() <= 0.02 * expected.norm():
        raise RuntimeError("a replay gave other values than an ordinary pass")
    return replay
