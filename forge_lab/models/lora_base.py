"""Release 0.1's import path of what is now in `files.py` and `causal.py`."""

from forge_lab.models.causal import load_network, longest_context, quietly, read_config
from forge_lab.models.files import ModelFiles, UnreachableError

__all__ = ["Base", "UnreachableError", "longest_context", "quietly"]


class Base(ModelFiles):
    """`ModelFiles`, with `read_config` and `load_network` as methods."""

    config = read_config
    load = load_network
