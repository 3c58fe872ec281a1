"""Fill-in-the-middle (FIM): the transform, its sentinel tokens, and cutting token ids at any character."""

from forge_lab.data.fim.transform import FimTransform, Segment

__all__ = ["FimTransform", "Segment"]
