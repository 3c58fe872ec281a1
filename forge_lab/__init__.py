"""Models, data, trainers and widgets behind the forge_lab notebooks. Importing this loads no torch."""

from forge_lab.errors import ForgeError

__version__ = "0.1.0"
__all__ = ["ForgeError", "__version__"]
