"""The models, data, trainers and widgets that the forge_lab notebooks use. Importing this loads no torch."""

import os

from forge_lab.errors import ForgeError

# With old or unreadable firmware, RCCL needs this on gfx942 and gfx950. HIP reads it once, as it starts, so a
# rank of torchrun sets it on import.
if "LOCAL_RANK" in os.environ:
    os.environ.setdefault("HSA_NO_SCRATCH_RECLAIM", "1")

__version__ = "0.2.0"
__all__ = ["ForgeError", "__version__"]
