"""Jobs that the first release's notebooks 05 and 07 import. Today's notebooks define their own."""

from forge_lab.recipes import qat, sorting
from forge_lab.settings import QatSettings, SortingSettings
from forge_lab.training import CrossEntropy, FitResult, fit


def dense_twin(settings: QatSettings) -> FitResult:
    """Train the dense baseline of a ternary run."""
    data = qat.load_data(settings)
    return qat.train(CrossEntropy(qat.build_twin(settings, data)), data, settings)


def sort_by_diffusion(settings: SortingSettings) -> FitResult:
    """Train a diffusion model to sort digits."""
    return _sort(settings, "diffusion")


def sort_autoregressively(settings: SortingSettings) -> FitResult:
    """Train an autoregressive model to sort digits."""
    return _sort(settings, "autoregressive")


def _sort(settings: SortingSettings, objective: sorting.Objective) -> FitResult:
    data = sorting.load_data(settings, objective)
    return fit(CrossEntropy(sorting.build_model(settings, data, objective)), data, settings)
