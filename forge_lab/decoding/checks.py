"""Two checks of a fast path, which batches and caches: against the model's plain `forward`, and against fp32.

The plain path gives the model one whole row and nothing else, so it is right for any model. A batch or a cache may
not be: a recurrent state carries padding along, some position encodings count it or depend on the longest row, and a
user's layer may mix rows or positions. No config says so reliably, so the fast path is tried.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from forge_lab import selfcheck
from forge_lab.decoding import autoregressive, graphs
from forge_lab.decoding.diffusion import attention_for
from forge_lab.decoding.passes import Passes
from forge_lab.errors import ForgeError, first_line, warn_once
from forge_lab.kernels.switch import autocast_type
from forge_lab.models import LanguageModel, Transformer
from forge_lab.models.causal import CausalModel
from forge_lab.models.logits import states_and_head
from forge_lab.selfcheck import COMPILING, GRAPHS, Stages, Trial, logit_results
from forge_lab.settings import GenerateSettings

logger = logging.getLogger(__name__)
Rows = list[list[int]]
LAST = 2  # positions of a row that are compared: a prompt's last, and one step after it
MIDDLE = 256  # tokens: a row that is long enough to show a change in the position encoding
SHORT = 32  # tokens in the longest row that is tried for a single prompt, which has no padding
FURTHEST = 4096  # new tokens that the longest row allows for. Few texts reach a larger `gen_length`
ROUNDINGS = 8  # a row's logits may differ by this many roundings of the model's precision,
LEAST_TOLERANCE = 2e-5  # or by this share of their norm
FP32_LENGTH = 128  # of a row: several of the blocks of keys that attention kernels work in
FP32_STEPS = graphs.EAGER_CALLS + 5  # so that the last ones are replayed
FP32_SAMPLES, FP32_ROWS = 3, 2


@contextmanager
def inferring(model: LanguageModel) -> Iterator[None]:
    """Turn off dropout and gradients inside this context. Refuse a model whose kind is unclear."""
    if not model.is_diffusion and any(getattr(part, "is_diffusion", False) for part in model.modules()):
        raise ForgeError(
            "This module wraps a diffusion model, and would pass for a next-token one. Subclass Transformer."
        )
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        # Other models may store tensors, which could not be used in training if inference mode had made them.
        with torch.inference_mode() if is_standard(model) else torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def is_standard(model: LanguageModel) -> bool:
    """Return whether a model is our transformer without a user's code, whose fast path is known to be exact."""
    return isinstance(model, Transformer) and not graphs.own_code(model)


def block_size_of(model: Any) -> int | None:
    return model.config.block_size if model.is_diffusion else None


def choose_path(
    model: LanguageModel, prompts: Sequence[Sequence[int]], settings: GenerateSettings, batch_size: int
) -> tuple[bool, int]:
    """Return whether to decode on the plain path, and the batch size."""
    uncached = settings.cache == "none" and not model.is_diffusion
    if uncached or not isinstance(model, Transformer | CausalModel):
        return True, 1
    rows, own = min(batch_size, len(prompts)), graphs.own_code(model)
    if not (rows and own) and (rows <= 1 or isinstance(model, Transformer)):
        return False, batch_size
    if not own:  # first, so that a faulty kernel is not blamed on the model
        checked(model, settings, rows, plain=False)
    longest = max(map(len, prompts)) + min(settings.gen_length, FURTHEST) if rows > 1 else SHORT
    fast = partial(last_logits, model, settings=settings.replace(graph=False))
    with attention_for(model, settings):
        if matches_plain(model, fast, min(longest, model.context)):
            return False, batch_size
    if own:
        warn_once(
            f"With {', '.join(own)}, a batch or a cache does not give this model's own logits, so each pass computes "
            "one whole text. To be faster, pass on forward's keyword arguments, and mix tokens only in attention."
        )
    return bool(own), 1


def matches_plain(model: LanguageModel, fast: Callable[[Rows, int], Tensor], longest: int) -> bool:
    """Return whether short rows get their plain logits from `fast`, in a batch with a row of `longest` tokens.

    `fast` maps rows of ids, the longest first, and a count to the logits of that many last positions of each.
    """
    block, generator = block_size_of(model), torch.Generator().manual_seed(0)
    count, weight = block or LAST, next(model.parameters())
    lengths = (max(n - n % (block or 1), count) for n in (longest, min(longest // 2, MIDDLE), 0))
    rows = [
        torch.randint(model.vocab_size, (n,), generator=generator, device="cpu").tolist() for n in lengths
    ]
    try:
        found = fast(rows, count)[1:].float()
    except (
        Exception
    ) as error:  # such as a forward that takes one row, or ids alone. Any other fault will recur
        logger.debug("The fast path fails (%s), so each row runs alone.", first_line(error))
        return False
    expected = _plain_logits(model, rows[1:], count).float()
    # A model may rule tokens out with -inf. Logits that are NaN on both paths are reported later.
    found, expected = (x.nan_to_num(0, 0, 0).flatten(1) for x in (found, expected))
    tolerance = max(ROUNDINGS * torch.finfo(autocast_type(weight) or weight.dtype).eps, LEAST_TOLERANCE)
    return bool(((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())


def checked(model: LanguageModel, settings: GenerateSettings, rows: int, *, plain: bool) -> GenerateSettings:
    """On a GPU, check the path of `rows` prompts against fp32. Return the settings without the stages that fail."""
    if not selfcheck.is_checked(model.device):
        return settings
    graphed = not plain and graphs.replays(model, settings)
    # Only a next-token step's compiled code also serves the job, whose batch size it must then have.
    compiled = graphed and bool(settings.compile) and not model.is_diffusion
    rows = rows if compiled else min(rows * (2 if settings.cfg_scale else 1), FP32_ROWS)

    def fast(ids: Rows, count: int, off: Stages) -> dict[str, Tensor]:
        if plain:
            return reference(ids, count)
        chosen = settings.replace(
            graph=graphed and GRAPHS not in off, compile=compiled and COMPILING not in off
        )
        return logit_results(last_logits(model, ids, count, chosen)[-FP32_ROWS:])

    def reference(ids: Rows, count: int) -> dict[str, Tensor]:
        return logit_results(_plain_logits(model, ids[-FP32_ROWS:], count))

    def trials() -> list[Trial]:
        samples = [_random_rows(model, rows, seed) for seed in range(FP32_SAMPLES)]
        found = [Trial(partial(fast, *sample), partial(reference, *sample)) for sample in samples]
        if not is_standard(model):  # its cache need not be exact, so it may agree with the same calls in fp32
            found.append(Trial(found[0].fast, partial(found[0].fast, frozenset({GRAPHS}))))
        return found

    shape = (rows, plain, settings.cache, settings.open_blocks, autocast_type(next(model.parameters())))
    with attention_for(model, settings):
        own_stages = [GRAPHS] * graphed + [COMPILING] * compiled
        off = selfcheck.check("decoding", model, shape, trials, own_stages=own_stages)
    if COMPILING in off:
        graphs.distrust_compiled_layers()
    return settings.replace(graph=False) if GRAPHS in off else settings


def last_logits(model: Any, rows: Rows, count: int, settings: GenerateSettings) -> Tensor:
    """Return the logits of each row's last `count` positions from the fast path: [rows, count, vocabulary]."""
    if model.is_diffusion:
        return _last_diffusion_logits(model, rows, count, settings)
    found, last = list[Tensor](), torch.tensor([row[-count:] for row in rows], device=model.device)

    def record_and_force(logits: Tensor) -> autoregressive.Next | None:
        found.append(logits[:, 0].clone())
        return autoregressive.Next(last[:, len(found), None]) if len(found) < count else None

    autoregressive.run(
        model, [row[: len(row) - count + 1] for row in rows], count, record_and_force, settings
    )
    return torch.stack(found, dim=1)


def _last_diffusion_logits(model: Transformer, rows: Rows, count: int, settings: GenerateSettings) -> Tensor:
    """Fill the cache, and recompute the last positions. An approximate cache is exact while no token changes."""
    lengths = [len(row) for row in rows]
    passes = Passes(model, lengths, settings)
    canvas, windows = passes.canvas(rows), [range(length - count, length) for length in lengths]
    if passes.cache and model.config.block_size:
        passes.window(canvas, [range(length) for length in lengths], max(lengths))
    elif passes.cache:
        passes.whole(canvas)
    for _ in range(graphs.EAGER_CALLS + 1 if passes.graphed else 1):
        states = passes.window(canvas, windows, count) if passes.cache else passes.whole(canvas)
    starts = [0 if passes.cache else window.start for window in windows]
    last = [row[start : start + count] for row, start in zip(states, starts, strict=True)]
    return passes.head(torch.stack(last))


def _plain_logits(model: LanguageModel, rows: Rows, count: int) -> Tensor:
    outputs = (states_and_head(model, torch.tensor([row], device=model.device)) for row in rows)
    return torch.cat([head(states[:, -count:]) for states, head in outputs])


def _random_rows(model: LanguageModel, count: int, seed: int) -> tuple[Rows, int]:
    """Return rows of two lengths, so that their masks differ, and how many last positions to compare."""
    block, context = block_size_of(model), model.context
    unit = min(block, context) if block else min(FP32_STEPS, max(context // 4, 1))
    longest = min(max(FP32_LENGTH // unit, 2), context // unit) * unit
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(model.vocab_size, (count, longest), generator=generator, device="cpu")
    lengths = cycle((longest, max(longest // unit // 2, 1) * unit))
    return [row[:length] for row, length in zip(ids.tolist(), lengths, strict=False)], unit
