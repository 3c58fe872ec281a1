"""What a run trains and validates on. An objective whose data depends on the model brings a `Feed` of its own."""

from collections.abc import Callable, Generator, Mapping

from forge_lab.data.examples import TrainingData
from forge_lab.runs import Run
from forge_lab.training.loop import Batch, Engine, step_batches
from forge_lab.training.validation import Validation, validation_digest


class Feed:
    """Supplies stored examples, and validates by their cross-entropy. Every rank makes the same calls.

    An objective with a method `feed`, which takes these arguments, supplies its own.

    Args:
        engine: Holds the objective and the settings.
        data: The run's data.
        val_count: The examples in one validation.

    Attributes:
        has_val_loss: Whether a validation loss that is not finite means that the run has diverged.
    """

    has_val_loss = False

    def __init__(self, engine: Engine, data: TrainingData, val_count: int) -> None:
        self.engine, self.data, self.val_count = engine, data, val_count

    def digest(self) -> str:
        """Return a hash that is equal for two runs if their validation losses can be compared."""
        return validation_digest(self.data.val, self.val_count)

    def check(self, resumed: bool) -> None:
        """Refuse what cannot be trained, before anything is written."""
        self._validation = Validation(self.engine, self.data, self.val_count)
        self.has_val_loss = bool(self._validation.main.targets)
        if not resumed and len(self.data.val):  # a resumed run without validation targets goes on
            self._validation.main.require_targets()

    def prepare(self, run: Run, steps: range, stopping: Callable[[], bool]) -> None:
        """Do the work that precedes `steps`, which count from 0. Once `stopping()`, only the first will be taken."""

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        """Yield this rank's batch for each step."""
        settings, on_gpu = self.engine.settings, self.engine.accelerator.device.type == "cuda"
        # On a CPU a worker has no idle core to use, and after its fork the trainer copies each page that it writes.
        workers = settings.num_workers if on_gpu or "num_workers" in settings.given() else 0
        return step_batches(
            self.data.train,
            settings.examples_per_step,
            steps,
            num_workers=workers,
            pin_memory=on_gpu,
            rank_slice=self.engine.rank_slice,
        )

    def log_fields(self, parts: Mapping[str, float]) -> Mapping[str, float]:
        """Return what to log of the last step, given the named terms of its loss."""
        return {f"loss_{name}": value for name, value in parts.items()}

    def validate(self) -> Mapping[str, float | None]:
        """Return `val_loss`, of which less is better, and other figures. Nothing if no example is held out."""
        return self._validation.measure()
