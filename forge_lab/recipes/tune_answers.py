"""Release 0.1's import path of `Answerer` and `answerer`."""

from forge_lab.recipes.generate import Answerer, answerer

__all__ = ["Answerer", "answerer"]
