"""The names that release 0.1's notebook 07 imports. The current notebook uses `puzzles`."""

from forge_lab.data.puzzles import Sorting
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding.comparison import Score
from forge_lab.models import Transformer
from forge_lab.recipes import puzzles
from forge_lab.recipes.puzzles import LLADA, LLADA_NEEDS_GB, Objective, build_model, load_data, resolve
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import DenoiseSettings

PRESETS = puzzles.PRESETS["sorting"]

__all__ = [
    "LLADA",
    "LLADA_NEEDS_GB",
    "PRESETS",
    "Objective",
    "build_model",
    "load_data",
    "resolve",
    "resolve_decoding",
    "score",
]


def resolve_decoding(settings: DenoiseSettings, workspace: Workspace) -> DenoiseSettings:
    return puzzles.resolve_decoding(settings.with_defaults({"cache": "dual"}), workspace)


def score(
    diffusion: Transformer, autoregressive: Transformer, tokenizer: Tokenizer, digits: int, problems: int
) -> list[Score]:
    return puzzles.score(Sorting(digits), [diffusion, autoregressive], tokenizer, problems)
