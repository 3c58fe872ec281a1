"""The sorting task of `puzzles`, under the names that the first release gave it."""

from forge_lab.data.examples import TrainingData
from forge_lab.data.puzzles import Problem, Sorting, Split, draw_problem, puzzle_data


def sorting_problem(index: int, digits: int, split: Split, seed: int = 0) -> Problem:
    """Return problem number `index` of a split, with `digits` digits to sort."""
    return draw_problem(Sorting(digits), index, split, seed)


def sorting_data(digits: int, seed: int, *, head_starts: bool = False) -> TrainingData:
    """Return the training and validation examples for sorting `digits` digits."""
    return puzzle_data(Sorting(digits), seed, head_starts=head_starts)
