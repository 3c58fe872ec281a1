"""What every model has, and the wrapper that gives it to a module from elsewhere."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab.errors import ForgeError
from forge_lab.models import weights as stored
from forge_lab.models.logits import logits_of, loss_of

Builder = Callable[..., nn.Module]  # takes the standard model or nothing, and returns the user's model


class LanguageModel(nn.Module):
    """The interface of `Transformer`, and of whatever `as_model` wraps.

    `model(input_ids)` maps ids [batch, tokens] to logits [batch, tokens, vocabulary].
    `model(input_ids, targets, weights)` returns their summed cross-entropy: see `logits.cross_entropy`.
    """

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        raise NotImplementedError

    @property
    def context(self) -> int:
        """The most tokens in a row, or `sys.maxsize` if the model names no limit."""
        raise NotImplementedError

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end a text."""
        raise NotImplementedError

    @property
    def is_diffusion(self) -> bool:
        """Whether the model fills masks. If not, it predicts the next token."""
        return False

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def load_weights(self, folder: str | Path) -> None:
        """Copy in the weights of a checkpoint. Raise a ForgeError if it holds a different model."""
        raise NotImplementedError


class WrappedModel(LanguageModel):
    """A module from ids to logits, as `network`. Its own attributes and methods are used where it has them."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.training = network, network.training

    def forward(
        self, input_ids: Tensor, targets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if targets is None:
            return logits_of(self.network, input_ids)
        return loss_of(self.network, input_ids, targets, weights)

    @functools.cached_property
    def vocab_size(self) -> int:  # type: ignore[override]
        if isinstance(size := getattr(self.network, "vocab_size", None), int):
            return size
        with torch.no_grad():
            return self(torch.zeros(1, 2, dtype=torch.long, device=self.device)).shape[2]

    @functools.cached_property
    def context(self) -> int:  # type: ignore[override]
        config = getattr(self.network, "config", None)
        limits = [getattr(config, name, None) for name in ("max_position_embeddings", "n_positions")]
        limits.append(getattr(self.network, "context", None))
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), sys.maxsize)

    @functools.cached_property
    def end_ids(self) -> list[int]:  # type: ignore[override]
        return list(getattr(self.network, "end_ids", ()))

    def load_weights(self, folder: str | Path) -> None:
        if hasattr(self.network, "load_weights"):
            self.network.load_weights(Path(folder))
        else:
            stored.load_state(self.network, Path(folder))


def as_model(module: Any) -> LanguageModel:
    """Return one of our models as it is, and wrap a transformers model or any other module from ids to logits."""
    from forge_lab.models.causal import CausalModel  # which builds on this file

    if isinstance(module, LanguageModel):
        return module
    if not isinstance(module, nn.Module):
        raise ForgeError(f"A model must be a torch.nn.Module, and this is a {type(module).__name__}.")
    return CausalModel(module) if hasattr(module, "prepare_inputs_for_generation") else WrappedModel(module)


def apply_builder(build: Builder, standard: Callable[[], nn.Module]) -> nn.Module:
    """Return the module that a user's function builds. If it needs an argument, it gets `standard()`."""
    if isinstance(build, nn.Module) or not callable(build):
        raise ForgeError(f"build must be a function that returns the model, and is a {type(build).__name__}.")
    parameters = inspect.signature(build).parameters.values()
    needed = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if len(needed) > 1 or any(p.kind is p.KEYWORD_ONLY for p in needed):
        raise ForgeError(
            "build must take the standard model as its one argument, or no argument. "
            "Bind the others with functools.partial."
        )
    module = build(standard()) if needed else build()
    if not isinstance(module, nn.Module):
        raise ForgeError(f"build returned {type(module).__name__}. End it with `return model`.")
    return module
