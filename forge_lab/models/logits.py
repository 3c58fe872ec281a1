"""Getting logits, or their loss, from any model. Its `forward` is always called.

The full logits, [batch, tokens, vocabulary], are the largest tensor of a pass, and most callers need only their
loss or a few positions. Two rules save that memory without skipping anyone's code: `LazyLogits` and `delegates`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from forge_lab.errors import ForgeError
from forge_lab.kernels.cross_entropy import IGNORE, head_cross_entropy, summed_cross_entropy
from forge_lab.kernels.switch import autocast_type
from forge_lab.kernels.transformers_calls import uncached_pass
from forge_lab.models.projections import is_plain

host_targets = WeakTensorKeyDictionary()  # for the targets of each micro-batch, their copy on the host


class LazyLogits(Tensor):
    """`head(hidden)`, computed when something first uses it, as a cap on the logits would.

    Logits that nothing has used can give their loss a chunk at a time, or their values at a few positions.
    """

    head: Any
    hidden: Tensor
    _modes: tuple[bool, torch.dtype | None]  # of gradients and autocast, where the head would have run
    _value: Tensor | None = None

    @classmethod
    def of(cls, head: nn.Module, hidden: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return head(hidden)
        lazy = Tensor._make_subclass(cls, torch.empty(0), hidden.requires_grad)
        lazy.head, lazy.hidden, lazy._modes = head, hidden, (torch.is_grad_enabled(), autocast_type(hidden))
        return lazy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._compute, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _compute(self) -> Tensor:
        if self._value is None:
            gradients, dtype = self._modes
            with (
                torch.set_grad_enabled(gradients),
                torch.autocast(self.hidden.device.type, dtype, bool(dtype)),
            ):
                self._value = self.head(self.hidden)
        return self._value


def unused(logits: Tensor) -> LazyLogits | None:
    """Return `logits` if they are lazy and nothing has used them."""
    return logits if isinstance(logits, LazyLogits) and logits._value is None else None


def matmul_of(logits: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the hidden states [batch * tokens, width] and the head's weight, if unused logits are their product."""
    lazy = unused(logits)
    if lazy is None or not _is_bare(lazy.head):
        return None
    return lazy.hidden.flatten(0, 1), lazy.head.weight


def chunks_loss(model: nn.Module) -> bool:
    """Return whether to expect a loss that never holds the full logits. Only estimates of memory rely on it."""
    return delegates(model, "targets", "weights", "lazy") and _is_bare(getattr(model, "lm_head", None))


def _is_bare(head: Any) -> bool:
    return type(head) is nn.Linear and is_plain(head) and head.bias is None


def cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return `F.cross_entropy(logits, targets, reduction="sum")` in fp32, for lazy logits a chunk at a time.

    Args:
        logits: [batch, tokens, vocabulary].
        targets: [batch, tokens]: the id to predict at each position, or `IGNORE`.
        weights: [batch, tokens], or None: a factor on each target's loss.
    """
    targets, weights = targets.flatten(), None if weights is None else weights.flatten()
    if (factors := matmul_of(logits)) and not (weights is not None and weights.requires_grad):
        return head_cross_entropy(*factors, targets, weights)
    return summed_cross_entropy(logits.flatten(0, 1), targets, weights)


def target_positions(targets: Tensor) -> Tensor:
    """Return the flat indices of the targets that count. For those in `host_targets`, without a wait for the GPU."""
    unedited = targets in host_targets and not (targets.is_inference() or targets._version)
    found = (host_targets[targets] if unedited else targets).flatten().ne(IGNORE).nonzero()[:, 0]
    return found.to(targets.device, non_blocking=True)


def accepts(model: nn.Module, *names: str) -> bool:
    """Return whether the model's `forward` names each of these parameters. `**kwargs` names none."""
    return _parameters(getattr(model.forward, "__func__", model.forward)).issuperset(names)


@functools.lru_cache(maxsize=16)
def _parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def delegates(model: nn.Module, *names: str) -> bool:
    """Return whether to pass the model these parameters, with which it returns something other than its logits.

    A `forward` that does not name them, or a hook on the model, would take that result for the logits.
    """
    return not torch.compiler.is_compiling() and is_plain(model) and accepts(model, *names)


def logits_of(model: nn.Module, input_ids: Tensor, *, lazy: bool = False, **options: Any) -> Tensor:
    """Call the model on ids [batch, tokens], and return its logits [batch, tokens, vocabulary].

    It may return them as they are, as the first of a tuple, or under the name `logits`. With `lazy` they may be
    `LazyLogits`. `options` are further arguments of its `forward`.
    """
    if hasattr(model, "prepare_inputs_for_generation"):  # transformers, or PEFT around it
        output = uncached_pass(model, input_ids)
    else:
        output = model(input_ids, **options, **({"lazy": True} if lazy and delegates(model, "lazy") else {}))
    if isinstance(output, LazyLogits):
        return output if unused(output) is not None else output._compute()
    output = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    logits = output[0] if isinstance(output, (tuple, list)) else output
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != input_ids.shape:
        found = f"the shape {list(logits.shape)}" if isinstance(logits, Tensor) else "no logits"
        raise ForgeError(
            f"For ids of shape {list(input_ids.shape)}, {type(model).__name__} returns {found}. "
            "It must return logits of shape [batch, tokens, vocabulary]."
        )
    return logits


def loss_of(model: nn.Module, input_ids: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the summed cross-entropy: from a `forward` that takes `targets` and `weights`, or from the logits."""
    if delegates(model, "targets", "weights"):
        return model(input_ids, targets=targets, weights=weights)
    logits = logits_of(model, input_ids, **training_inputs(model, input_ids, targets))
    return cross_entropy(logits, targets, weights)


def training_inputs(model: Any, input_ids: Tensor, targets: Tensor) -> dict[str, Any]:
    """Return the options for the logits that predict `targets`. Only block diffusion has any: the unmasked ids."""
    return model.training_inputs(input_ids, targets) if hasattr(model, "training_inputs") else {}


def states_and_head(model: nn.Module, input_ids: Tensor, **options: Any) -> tuple[Tensor, nn.Module]:
    """Call the model, and return states [batch, tokens, width] and the module that maps any of them to logits.

    If `forward` does more than apply its head, the states are the logits and the module changes nothing.
    """
    lazy = unused(logits := logits_of(model, input_ids, lazy=True, **options))
    return (logits, nn.Identity()) if lazy is None else (lazy.hidden, lazy.head)


def logits_at(
    model: nn.Module, input_ids: Tensor, places: Tensor, size: int, **options: Any
) -> Iterator[Tensor]:
    """Call the model, and yield its logits at `places` of the flattened batch, as [at most `size`, vocabulary]."""
    if delegates(model, "places"):
        return iter(model(input_ids, places=places, **options).split(size))
    states, head = states_and_head(model, input_ids, **options)
    return map(head, states.flatten(0, 1)[places].split(size))


def factors_at(
    model: nn.Module, input_ids: Tensor, targets: Tensor, places: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Call the model, and return its states [places, width] and the head's weight, whose product is its logits.

    If the logits are more than that product, return those at `places` of the flattened batch, and None.
    """
    if not delegates(model, "places"):
        logits = logits_of(
            model, input_ids, lazy=True, **training_inputs(model, input_ids, targets), **options
        )
        states, weight = matmul_of(logits) or (logits.flatten(0, 1), None)
        return states[places], weight
    head: Any = getattr(model, "head", None)
    if not _is_bare(head):
        return model(input_ids, places=places, **options), None

    def lazily(hidden: Tensor) -> Tensor:  # a transformers model has no `lazy`, so its head is stood in for
        del head.forward
        return LazyLogits.of(head, hidden.flatten(0, 1)[places][None])

    head.forward = lazily
    try:
        logits = model(input_ids, **options)
    finally:
        uncalled = vars(head).pop("forward", None)  # some models use the head's weight without calling it
    return matmul_of(logits) or (logits.flatten(0, 1)[places] if uncalled else logits[0], None)
