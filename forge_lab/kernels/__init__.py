"""Triton kernels, each with a PyTorch reference. Triton is imported only when a GPU first needs it."""

from forge_lab.kernels.switch import NAMES, using

__all__ = ["NAMES", "using"]
