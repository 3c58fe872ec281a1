"""Sample tokens from logits, without reading anything back from the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from forge_lab.settings.generate import DrawSettings

NOT_FINITE = -1  # what `Sampler` gives for logits with a NaN, or without a finite maximum
PAGE = 16  # tokens whose noise is drawn at once


class Sampler:
    """The next-token sampler of a batch.

    A row's nth token depends only on its seed, n and its logits. So neither the other rows nor a guess changes it.
    """

    def __init__(self, settings: DrawSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._pages: dict[tuple[int, int], Tensor] = {}  # the noise in use, by its seed and number

    def __call__(self, logits: Tensor, rows: Sequence[tuple[int, int]]) -> Tensor:
        """Map logits, [rows, tokens, vocabulary], to ids, [rows, tokens].

        `rows` has each row's seed, and the number of its earlier tokens.
        """
        temperature, top_p = self._settings.temperature, self._settings.top_p
        if temperature == 0:
            peaks, ids = likeliest(logits)
        else:
            noise = self._noise_for(
                [(seed, done + n) for seed, done in rows for n in range(logits.shape[1])], logits
            )
            ids = _pick(logits.flatten(0, 1), temperature, top_p, noise).view(logits.shape[:2])
            peaks = logits.amax(-1)
        return ids.where(peaks.isfinite(), NOT_FINITE)

    def _noise_for(self, tokens: Sequence[tuple[int, int]], logits: Tensor) -> Tensor:
        """Return the noise of each token, given as its row's seed and its index. Keep only the pages that it is on."""
        wanted = {(seed, index // PAGE) for seed, index in tokens}
        self._pages = {key: page for key, page in self._pages.items() if key in wanted}
        for seed, number in wanted - self._pages.keys():
            mixed = np.random.SeedSequence([int(seed) % 2**64, number]).generate_state(1, np.uint64)
            generator = torch.Generator(self._device).manual_seed(int(mixed[0]))
            self._pages[seed, number] = _noise(PAGE, logits, generator)
        return torch.stack([self._pages[seed, index // PAGE][index % PAGE] for seed, index in tokens])


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return `logits.max(-1)`. On a CPU, NumPy's vectorised argmax is several times as fast."""
    if logits.device.type != "cpu" or logits.dtype != torch.float32:
        return logits.max(-1)
    ids = torch.from_numpy(logits.numpy(force=True).argmax(-1, keepdims=True))
    return logits.gather(-1, ids)[..., 0], ids[..., 0]


def draw(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> Tensor:
    """Sample ids, [rows, 1], from logits, [rows, vocabulary], with temperature and nucleus (top-p) sampling."""
    if temperature == 0:
        return likeliest(logits)[1][:, None]
    return _pick(logits, temperature, top_p, _noise(len(logits), logits, generator))


def _noise(count: int, logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return exponential noise for `count` samples: [count, 2, the root of the vocabulary's size]."""
    side = math.isqrt(logits.shape[-1] - 1) + 1
    noise = torch.empty((count, 2, side), dtype=torch.float64, device=logits.device)
    return noise.exponential_(generator=generator)


def _pick(logits: Tensor, temperature: float, top_p: float, noise: Tensor) -> Tensor:
    """Lay the vocabulary out as a square, and sample a line of it and then a token in that line.

    The argmax of weights divided by exponential noise is a sample from them, which rounding seldom changes. Two
    such draws need far less noise than one over the whole vocabulary.
    """
    side, tiny = noise.shape[-1], torch.finfo(torch.float32).tiny
    weights = (
        (logits.float() - logits.amax(-1, keepdim=True)).div_(min(max(temperature, tiny), 1 / tiny)).exp_()
    )
    if top_p < 1:
        weights = _nucleus(weights, top_p)
    square = F.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    line = (square.sum(-1) / noise[:, 0]).argmax(-1, keepdim=True)
    chosen = square.gather(1, line[:, :, None].expand(-1, 1, side))[:, 0]
    return line * side + (chosen / noise[:, 1]).argmax(-1, keepdim=True)


def _nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Keep the fewest weights that hold `top_p` of each row's sum, and zero the others. Ties keep the first."""
    if weights.device.type == "cpu":  # NumPy's vectorised sort is twenty times as fast
        ordered = torch.from_numpy(np.sort(weights.numpy(force=True))).flip(-1)
    else:
        ordered = weights.sort(descending=True).values
    sums = ordered.cumsum(-1, dtype=torch.float64)
    last = torch.searchsorted(sums, top_p * sums[:, -1:]).clamp_(max=weights.shape[1] - 1)
    least = ordered.gather(-1, last)
    above, equal = weights > least, weights == least
    room = last + 1 - above.sum(-1, keepdim=True)
    return weights * (above | (equal & (equal.cumsum(-1) <= room)))
