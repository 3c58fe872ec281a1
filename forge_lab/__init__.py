"""The models, data, trainers and widgets that the forge_lab notebooks use. Importing this loads no torch."""

from forge_lab.errors import ForgeError

__version__ = "0.2.0"
__all__ = ["ForgeError", "__version__"]
