"""Sample tokens from logits, without reading anything back from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forge_lab.settings.generate import DrawSettings

NOT_FINITE = -1  # what `Sampler` gives for logits with a NaN, or without a finite maximum


class Sampler:
    """The next-token sampler of a batch. A row's tokens depend only on its own seed and logits."""

    def __init__(self, settings: DrawSettings, seeds: Sequence[int], device: torch.device) -> None:
        self._settings, self._seeds = settings, seeds
        self._generators = {seed: torch.Generator(device).manual_seed(seed) for seed in set(seeds)}

    def __call__(self, logits: Tensor) -> Tensor:
        """Map logits, [rows, vocabulary], to ids, [rows, 1]."""
        if self._settings.temperature == 0:
            ids = logits.argmax(-1, keepdim=True)
        else:
            noise = {seed: _noise(logits[0], generator) for seed, generator in self._generators.items()}
            rows = torch.stack([noise[seed] for seed in self._seeds] if len(noise) > 1 else [*noise.values()])
            ids = _pick(logits, self._settings.temperature, self._settings.top_p, rows)
        return ids.where(logits.amax(-1, keepdim=True).isfinite(), NOT_FINITE)


def draw(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> Tensor:
    """Sample ids, [rows, 1], from logits, [rows, vocabulary], with temperature and nucleus (top-p) sampling."""
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    return _pick(logits, temperature, top_p, _noise(logits, generator))


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return exponential noise. The argmax of probabilities divided by it is a sample from them."""
    return torch.empty(like.shape, dtype=torch.float64, device=like.device).exponential_(generator=generator)


def _pick(logits: Tensor, temperature: float, top_p: float, noise: Tensor) -> Tensor:
    """Sample as `torch.multinomial` does from the sorted probabilities, but without its check, a GPU sync."""
    scaled = (logits.double() - logits.amax(-1, keepdim=True)).div_(temperature)
    order = logits.argsort(dim=-1, descending=True, stable=True)
    probabilities = scaled.softmax(-1).gather(-1, order)
    probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    return order.gather(-1, probabilities.div_(noise).argmax(-1, keepdim=True))
