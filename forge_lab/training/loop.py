"""The training loop: when to update, log, validate, save and stop."""

import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from forge_lab import hardware
from forge_lab.data.examples import IGNORE, TrainingData
from forge_lab.errors import ForgeError, TerminatedError
from forge_lab.hardware.processes import process_group, report_peer_failure
from forge_lab.runs import Run, RunWriter
from forge_lab.settings import TrainSettings
from forge_lab.training import memory
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import Batch, step_batches
from forge_lab.training.checkpoints import (
    Progress,
    load_training_state,
    prune_checkpoints,
    record_validation,
    save_checkpoint,
)
from forge_lab.training.engine import Engine, Update
from forge_lab.training.interrupts import deferred_signals
from forge_lab.training.objectives import CrossEntropy
from forge_lab.training.plan import Plan, lock_run, make_plan, run_of
from forge_lab.training.schedule import learning_rate

logger = logging.getLogger(__name__)
PATIENCE = 10  # dropped updates in a row that end a run


@dataclass(frozen=True)
class FitResult:
    """How `fit` ended. The model holds the weights of `checkpoint`."""

    run: Run
    state: Literal["finished", "stopped"]
    step: int
    val_loss: float | None
    dropped_steps: int
    checkpoint: Path

    def __str__(self) -> str:
        loss = "" if self.val_loss is None else f", validation loss {self.val_loss:.3f}"
        dropped = f", {self.dropped_steps} non-finite updates dropped" if self.dropped_steps else ""
        return f"{self.state.capitalize()} at step {self.step}{loss}{dropped}. Checkpoint: {self.checkpoint}"


def fit(
    objective: CrossEntropy,
    data: TrainingData,
    settings: TrainSettings,
    *,
    before_step: Callable[[int], Mapping[str, float]] = lambda step: {},
    is_milestone: Callable[[int], bool] = lambda step: False,
) -> FitResult:
    """Train until the stop step, an interrupt or a stop request, and save.

    A finished run is loaded and left as it is. After SIGTERM it saves and raises `TerminatedError`.
    `before_step` gets each step's number, from 1, and what it returns joins that step's row of the log.
    A step that `is_milestone` is validated and saved, whatever `val_every` and `save_every` say.
    Under torchrun every process calls it with the same arguments, and they share each step.
    """
    with process_group(settings.device) as group:
        run, accelerator = run_of(settings), Accelerator.choose(settings)
        plan = make_plan(settings, data)  # refuses before the folder is made
        context = len(data.train[0].input_ids)
        needed = memory.check_fits(objective, plan.settings, context, accelerator.device)
        try:
            with lock_run(run, settings, data, group) as plan:
                if plan.checkpoint:
                    objective.model.load_weights(plan.checkpoint)
                # No name here holds the engine, so that its optimizer state goes with the traceback.
                return _Trainer(
                    run,
                    plan,
                    Engine(objective, plan.settings, accelerator, group),
                    data,
                    before_step,
                    is_milestone,
                ).train()
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
        # Out here the traceback is gone, and with it the frames that held the activations.
        objective.zero_grad()
        memory.release_memory()
        raise memory.explain_need(needed, plan.settings, context, accelerator.device)


class _Silent(RunWriter):
    """Only the first process of a group writes to the run directory."""

    def begin(self, record: Mapping[str, Any], step: int) -> None: ...

    def log(self, row: Mapping[str, Any]) -> None: ...

    @contextmanager
    def alive(self, **status: Any) -> Iterator[None]:
        yield


class _Trainer:
    def __init__(
        self,
        run: Run,
        plan: Plan,
        engine: Engine,
        data: TrainingData,
        before_step: Callable[[int], Mapping[str, float]],
        is_milestone: Callable[[int], bool],
    ) -> None:
        self.before_step, self.is_milestone = before_step, is_milestone
        self.run, self.plan, self.engine, self.data, self.settings = run, plan, engine, data, plan.settings
        self.group, self.checkpoint = engine.group, plan.checkpoint
        self.writer = _Silent(run) if self.group.rank else RunWriter(run)
        self.progress = load_training_state(plan.checkpoint, engine) if plan.checkpoint else Progress()
        self.stop_step = self.settings.max_steps or sys.maxsize
        self.began = time.monotonic() - self.progress.elapsed_s
        self.peak_tflops = hardware.peak_bf16_tflops(engine.accelerator.device)
        self.tokens, self.seconds = 0, 0.0  # since the last row of the log, without validation and saving
        self.bad_in_a_row, self.terminated = 0, False
        self.val_count = plan.record["data"]["val_examples"]
        self.val_batch = engine.rank_slice.batch(data.val, range(self.val_count))
        targets = self.val_batch.tensors["targets"]
        size = data.tokenizer.count_bytes(targets[targets != IGNORE].tolist()) if data.tokenizer else 0
        self.val_targets, self.val_bytes = self.group.sum(self.val_batch.target_count, size)

    def train(self) -> FitResult:
        progress = self.progress
        if progress.step >= self.stop_step:
            logger.info("%s is already at step %d: there is nothing to train.", self.run.path, progress.step)
            if self.run.status()["state"] != "finished":  # it was killed after its last save
                with self.writer.alive(step=progress.step, dropped_steps=progress.dropped_steps):
                    self.writer.status["state"] = "finished"
            return self._result()
        self._announce()
        with deferred_signals() as signals:
            self.writer.begin(self.plan.record, progress.step)
            with (
                self.writer.alive(step=progress.step, dropped_steps=progress.dropped_steps),
                report_peer_failure(),
            ):
                if progress.step == 0:
                    self._validate()
                self._steps(signals)
                self.writer.status["state"] = self._result().state
            self.group.wait()  # or a script's next job could read the run before it is closed
        if self.terminated or signal.SIGTERM in signals:
            raise TerminatedError(
                f"Terminated. Step {progress.step} is saved in {self.run.path}: resume from it."
            )
        return self._result()

    def _announce(self) -> None:
        settings, share, world = self.settings, self.engine.rank_slice, self.group.size
        processes = f", in {world} processes with {settings.parallel}" if world > 1 else ""
        logger.info("Training from step %d on %s%s.", self.progress.step, self.engine.accelerator, processes)
        count = settings.examples_per_step
        if not self.group.rank and share.size(count) * share.passes(count) * world > count:
            logger.warning(
                "A step's %d examples do not divide evenly among %d processes, so some will wait. "
                "Make grad_accum a multiple of %d.",
                *(count, world, world),
            )

    def _steps(self, signals: list[signal.Signals]) -> None:
        settings, progress = self.settings, self.progress
        batches = step_batches(
            self.data.train,
            settings.examples_per_step,
            range(progress.step, self.stop_step),
            num_workers=settings.num_workers,
            pin_memory=self.engine.accelerator.device.type == "cuda",
            share=self.engine.rank_slice,
        )
        bar = tqdm(
            total=settings.max_steps,
            initial=progress.step,
            unit="step",
            disable=True if self.group.rank else None,
        )
        with closing(batches), bar:
            while progress.step < self.stop_step:
                began = time.monotonic()
                batch = next(batches)
                scheduled = self.before_step(progress.step + 1)
                update = self._update(batch)
                self.seconds += time.monotonic() - began
                bar.set_postfix(loss=f"{update.loss:.3f}", refresh=False)
                bar.update()

                step, stopping = progress.step, self._must_stop(signals)
                last, milestone = step == self.stop_step, self.is_milestone(step)
                if stopping or last or step % settings.log_every == 0:
                    self._log(update, batch, scheduled)
                if self.bad_in_a_row >= PATIENCE:
                    raise self._diverged(f"{PATIENCE} updates in a row had a non-finite loss or gradient")
                if stopping and not (last or milestone):
                    self._save()  # before validating: whoever sent the signal may not wait long
                    self._must_stop(signals)  # a SIGTERM may have come meanwhile
                    if not self.terminated:
                        self._validate()
                        if not self.group.rank:
                            record_validation(self._result().checkpoint, progress.val_loss)
                    return
                if last or milestone or step % settings.val_every == 0:
                    self._validate()
                if last and progress.val_loss is None:
                    raise self._diverged("the validation loss is not finite")
                if (
                    last
                    or stopping
                    or ((milestone or step % settings.save_every == 0) and not self.bad_in_a_row)
                ):
                    self._save()
                if stopping:
                    return

    def _must_stop(self, signals: list[signal.Signals]) -> bool:
        """What one process is told holds for all, from the same step."""
        asked = bool(signals) or (not self.group.rank and self.run.stop_path.exists())
        stopping, terminated = self.group.sum(asked, signal.SIGTERM in signals)
        self.terminated = bool(terminated)
        return bool(stopping)

    def _update(self, batch: Batch) -> Update:
        progress = self.progress
        update = self.engine.update(batch, learning_rate(progress.step + 1, self.settings), progress.step)
        progress.step, progress.val_loss = progress.step + 1, None
        progress.dropped_steps += not update.applied
        self.bad_in_a_row = 0 if update.applied else self.bad_in_a_row + (not update.rescaling)
        self.tokens += batch.count_tokens()
        self.writer.status.update(step=progress.step, dropped_steps=progress.dropped_steps)
        return update

    def _log(self, update: Update, batch: Batch, scheduled: Mapping[str, float]) -> None:
        speed = self.group.sum(self.tokens)[0] / self.seconds
        flops = (
            speed
            / self.group.size
            * self.engine.objective.model.flops_per_token(batch.tensors["input_ids"].shape[1])
        )
        self.tokens, self.seconds = 0, 0.0
        self.writer.log(
            {
                "step": self.progress.step,
                "loss": update.loss,
                "lr": learning_rate(self.progress.step, self.settings),
                "grad_norm": update.grad_norm,
                "tok_per_sec": round(speed, 1),
                "elapsed_s": self._elapsed(),
                **memory.memory_in_use(self.engine.accelerator.device),
                "mfu": round(flops / (self.peak_tflops * 1e12), 5) if self.peak_tflops else None,
                "dropped_steps": self.progress.dropped_steps,
                **scheduled,
            }
        )

    def _validate(self) -> None:
        nats = self.engine.evaluate(self.val_batch, self.val_count)
        loss = nats / max(self.val_targets, 1)
        self.progress.val_loss = loss if math.isfinite(loss) else None
        self.writer.log(
            {
                "step": self.progress.step,
                "val_loss": loss,
                "val_bpb": nats / math.log(2) / self.val_bytes if self.val_bytes else None,
                "elapsed_s": self._elapsed(),
            }
        )

    def _save(self) -> None:
        self.progress.elapsed_s = self._elapsed()
        self.checkpoint = save_checkpoint(self.run, self.engine, self.data.tokenizer, self.progress)
        if not self.group.rank:
            prune_checkpoints(self.run, self.settings.keep_last)
        self.group.wait()

    def _elapsed(self) -> float:
        return round(time.monotonic() - self.began, 3)

    def _diverged(self, cause: str) -> ForgeError:
        return ForgeError(
            f"Training stopped at step {self.progress.step}: {cause}. Earlier checkpoints are whole. "
            "Start a new run with a lower max_lr or a longer warm-up, or with bf16 in place of fp16."
        )

    def _result(self) -> FitResult:
        progress = self.progress
        return FitResult(
            run=self.run,
            state="finished" if progress.step >= self.stop_step else "stopped",
            step=progress.step,
            val_loss=progress.val_loss,
            dropped_steps=progress.dropped_steps,
            checkpoint=self.checkpoint or self.run.latest_checkpoint(),
        )
