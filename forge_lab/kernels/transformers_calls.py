"""Calling a transformers model on a GPU: with safe strides, without waits, and without kernels from the Hub."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from forge_lab.kernels.attention import equal_strides

HUB_KERNELS = "USE_HUB_KERNELS"  # transformers' own variable. To transformers, unset means yes


def wants_hub_kernels() -> bool:
    """Return whether the user has asked for kernels from the Hub."""
    return os.environ.get(HUB_KERNELS, "").upper() in ("1", "ON", "YES", "TRUE")


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Keep transformers from downloading and running kernels in this block, unless the user has asked for them.

    `use_kernels=False` is not enough: some architectures and quantisers fetch their own, even in a forward pass.
    """
    unset = HUB_KERNELS not in os.environ
    os.environ.setdefault(HUB_KERNELS, "NO")
    hub = sys.modules.get("transformers.integrations.hub_kernels")
    # transformers 5.17 reads the variable only once, on import.
    stale = getattr(hub, "_kernels_enabled", None) is True and not wants_hub_kernels()
    try:
        with patch.object(hub, "_kernels_enabled", False) if stale else nullcontext():
            yield
    finally:
        if unset:
            os.environ.pop(HUB_KERNELS, None)


def use_equal_strides() -> None:
    """Pass the keys and values of transformers' SDPA attention through `equal_strides` from now on.

    Not for one call only, because gradient checkpointing runs the layers again in the backward pass.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attend = ALL_ATTENTION_FUNCTIONS["sdpa"]
    if attend.__module__ == __name__:
        return

    def sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        return attend(module, query, *equal_strides(key, value), *args, **kwargs)

    ALL_ATTENTION_FUNCTIONS.register("sdpa", sdpa)


def uncached_pass(network: Any, input_ids: Tensor) -> Any:
    """Return the output of a transformers or PEFT model for ids [batch, tokens], with no cache."""
    use_equal_strides()
    # Our rows never restart their positions, and transformers would wait for the GPU to find that out.
    with (
        without_hub_kernels(),
        patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None),
    ):
        return network(input_ids=input_ids, use_cache=False)
