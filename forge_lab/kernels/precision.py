"""Autocast's dtype, for code that does its own casts."""

import torch
from torch import Tensor


def autocast_type(x: Tensor) -> torch.dtype | None:
    """Return the type that autocast would give a product of `x`, or None if it would leave it alone."""
    device = x.device.type
    active = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if active else None
