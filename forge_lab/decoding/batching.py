"""Whether a model gives each row of a batch the logits that it gives that row alone.

A recurrent state carries padding along, some position encodings count it or depend on the longest row, and a user's
layer may mix rows. No config says so reliably, so a batch is tried.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from forge_lab.decoding.reuse import foreign_modules
from forge_lab.errors import first_line
from forge_lab.kernels.switch import autocast_type
from forge_lab.models import Transformer
from forge_lab.models.causal import CausalModel
from forge_lab.models.transformer import has_own_forward

logger = logging.getLogger(__name__)
LAST = 2  # positions of a row that are compared: a prompt's last, and one step after it
MIDDLE = 256  # tokens: a row that is long enough to show a change in the position encoding
ROUNDINGS = 8  # a row's logits may differ by this many roundings of the model's precision,
LEAST_TOLERANCE = 2e-5  # or by this share of their norm


def is_standard(model: Transformer | CausalModel) -> bool:
    """Return whether a model is our transformer without a user's code, whose batches are known to be exact."""
    return isinstance(model, Transformer) and not (foreign_modules(model) or has_own_forward(model))


def rows_are_independent(
    model: Transformer | CausalModel,
    logits_of: Callable[[list[list[int]]], Tensor],
    longest: int,
    block: int | None,
) -> bool:
    """Return whether short rows get their own logits in a batch with a row of `longest` tokens.

    Args:
        model: The model that `logits_of` runs.
        logits_of: Maps rows of ids, the longest first, to the logits of their last `block` or `LAST` positions.
        longest: The most tokens in a row of the job.
        block: A block-diffusion model's block size, of which every row's length is a multiple.
    """
    size = model.vocab_size if isinstance(model, CausalModel) else model.config.vocab_size
    generator, weight = torch.Generator().manual_seed(0), next(model.parameters())
    lengths = (max(n - n % (block or 1), block or LAST) for n in (longest, min(longest // 2, MIDDLE), 0))
    rows = [torch.randint(size, (n,), generator=generator, device="cpu").tolist() for n in lengths]
    try:
        together = logits_of(rows)[1:].float()
    except Exception as error:  # some architectures take one row only. Any other fault recurs with one row
        logger.debug("A batch fails (%s), so each row runs alone.", first_line(error))
        return False
    alone = torch.cat([logits_of([row]).float() for row in rows[1:]])
    tolerance = max(ROUNDINGS * torch.finfo(autocast_type(weight) or weight.dtype).eps, LEAST_TOLERANCE)
    error_by_row, size_by_row = (x.flatten(1).norm(dim=1) for x in (together - alone, alone))
    return bool((error_by_row <= tolerance * size_by_row).all())
