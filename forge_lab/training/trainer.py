"""`fit`, and what it does between the steps of loop.py: logging, validating, saving and stopping."""

from __future__ import annotations

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import nn
from tqdm import tqdm

from forge_lab import hardware
from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError, RewardError, TerminatedError
from forge_lab.hardware.processes import process_group, report_peer_failure
from forge_lab.models.custom_code import describe_code, unchanged
from forge_lab.models.custom_modules import Description
from forge_lab.models.interface import saves_itself
from forge_lab.run_writer import NullWriter, RunWriter
from forge_lab.runs import NOT_FINITE, Run, checkpoint_step, run_of
from forge_lab.settings import TrainSettings
from forge_lab.training import memory
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.checkpoints import (
    TrainingState,
    amend_state,
    best_checkpoint,
    load_training_state,
    lowest_val_loss,
    prune_checkpoints,
    save_checkpoint,
)
from forge_lab.training.contracts import SumCheck, as_metrics, check_model, check_optimizer_state
from forge_lab.training.feed import Feed
from forge_lab.training.loop import Batch, Engine, Update, train_steps
from forge_lab.training.method import check_same_code, check_same_method, describe_method
from forge_lab.training.objectives import as_objective
from forge_lab.training.optimizers import OptimizerFactory, learning_rate
from forge_lab.training.plan import Plan, lock_run, make_plan, with_suitable_embedding_rate

logger = logging.getLogger(__name__)
MAX_CONSECUTIVE_DROPS = 10  # the run ends after this many non-finite updates in a row
IN_BAR = ("loss", "accuracy", "reward")  # the fields of the log that the progress bar shows


@dataclass(frozen=True)
class FitResult:
    """The outcome of `fit`. The model then holds the weights that are saved in `checkpoint`."""

    run: Run
    state: Literal["finished", "stopped"]
    step: int
    val_loss: float | None
    dropped_steps: int
    checkpoint: Path
    interrupted: bool = False  # Ctrl+C was pressed, even if the run finished anyway

    def __str__(self) -> str:
        rewarded = self.run.settings().get("method") == "grpo"  # its validation loss is minus its reward
        name, best, sign = (
            ("held-out reward", "highest", -1) if rewarded else ("validation loss", "lowest", 1)
        )
        loss = "" if self.val_loss is None else f", {name} {sign * self.val_loss + 0:.3f}"
        dropped = f", {self.dropped_steps} non-finite updates dropped" if self.dropped_steps else ""
        ended = f"{self.state.capitalize()} at step {self.step}{loss}{dropped}. Checkpoint: {self.checkpoint}"
        if self.val_loss is None or (lowest := lowest_val_loss(self.run)) >= self.val_loss:
            return ended
        return f"{ended}\nThe {best} {name}, {sign * lowest + 0:.3f}, is that of {best_checkpoint(self.run)}"


def fit(
    objective: nn.Module,
    data: TrainingData,
    settings: TrainSettings,
    *,
    optimizer: OptimizerFactory | None = None,
    before_step: Callable[[int], Mapping[str, float]] = lambda step: {},
    on_validation: Callable[[int], Mapping[str, float]] = lambda step: {},
    is_milestone: Callable[[int], bool] = lambda step: False,
) -> FitResult:
    """Train until `max_steps`, Ctrl+C or a stop request, then save a checkpoint.

    A finished run is loaded and not trained again, and one whose model or loss was edited is refused. After
    SIGTERM, `fit` saves and raises `TerminatedError`. Under torchrun every rank calls it with the same arguments,
    and they share each step.

    Args:
        objective: `CrossEntropy` or a subclass around a model, or a bare model: any `nn.Module` from ids
            [batch, tokens] to logits [batch, tokens, vocabulary], or a transformers causal model.
        data: The training and validation examples.
        settings: The run directory, the schedule and the rest.
        optimizer: Builds any torch optimizer from the model, in place of `settings.optimizer`. Each group's
            `lr` is its peak rate, which the schedule scales.
        before_step: Called with each step's number, from 1. The dict of numbers that it returns is logged.
        on_validation: Called with the step's number at each validation, with the model in evaluation mode and
            no gradients. The dict of numbers that it returns is logged.
        is_milestone: Returns True for a step to validate and save, whatever `val_every` and `save_every` say.
    """
    objective, hooks = as_objective(objective), _Hooks(before_step, on_validation, is_milestone)
    with process_group(settings.device) as group:
        settings = with_suitable_embedding_rate(settings, objective.model)
        run, accelerator = run_of(settings), Accelerator.choose(settings)
        plan = make_plan(settings, data)  # refuse bad settings before the run directory is created
        example = data.train[0]
        context = len(example.input_ids)
        check_model(objective.model, example, data.vocab_size)
        if getattr(settings, "distill", 0) and not hasattr(objective, "teacher"):
            logger.warning("The settings name a teacher, and this objective has none. Use `Distillation`.")
        needed = memory.check_fits(objective, plan.settings, context, accelerator.device)
        try:
            with lock_run(run, settings, data, group) as plan:
                describe = partial(describe_code, objective, optimizer, before_step)
                code = describe()
                if plan.earlier and plan.checkpoint:  # before the model is given the run's weights
                    code = check_same_code(run, plan.earlier, plan.checkpoint, objective, code)
                build = partial(Engine, optimizer=optimizer, checkpoint=plan.checkpoint)
                # Do not keep the Engine in a variable: after an out-of-memory error, that would keep the
                # optimizer state allocated.
                return _Trainer(
                    run,
                    plan,
                    build(objective, plan.settings, accelerator, group),
                    data,
                    hooks,
                    lambda: unchanged(code, describe()),
                ).train()
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
        # Out of memory. Free it outside the `except` block, whose traceback keeps the activations alive.
        objective.zero_grad()
        memory.release_memory()
        raise memory.explain_need(needed, plan.settings, context, accelerator.device)


class _Trainer:
    """The state of one call of `fit`, and the work around its steps."""

    def __init__(
        self,
        run: Run,
        plan: Plan,
        engine: Engine,
        data: TrainingData,
        hooks: _Hooks,
        code: Callable[[], Description],
    ) -> None:
        self.run, self.engine, self.data, self.hooks, self.settings = run, engine, data, hooks, plan.settings
        self.group, self.checkpoint, self.code = engine.group, plan.checkpoint, code
        self.lowest_saved = lowest_val_loss(run)
        self.record = plan.record | describe_method(engine, len(data.train[0].input_ids))
        feed = getattr(engine.objective, "feed", Feed)
        self.feed: Feed = feed(engine, data, plan.record["data"]["val_examples"])
        self.record["validation"] = self.feed.digest()
        if plan.earlier and plan.checkpoint:
            check_same_method(run, plan.earlier, self.record, own_format=saves_itself(engine.objective.model))
        self.writer = writer = NullWriter(run) if self.group.rank else RunWriter(run)
        if compiled := engine.fast_path.compiled:
            compiled.on_compile = lambda: writer.status.update(compiling=True)
        self.progress = load_training_state(plan.checkpoint, engine) if plan.checkpoint else TrainingState()
        self.stop_step = self.settings.max_steps or sys.maxsize
        self.started = time.monotonic() - self.progress.elapsed_s
        self.peak_tflops = hardware.peak_bf16_tflops(engine.accelerator.device)
        self.tokens, self.seconds = 0, 0.0  # since the last row of the log, without validation and saving
        self.consecutive_drops, self.terminated = 0, False
        self.has_updated = self.warned_of_no_target = False
        self.sum_check = SumCheck(engine)
        self.feed.check(resumed=bool(plan.checkpoint))

    def train(self) -> FitResult:
        """Run the remaining steps, with the run directory open and signals deferred."""
        progress = self.progress
        if progress.step >= self.stop_step:
            logger.info("%s is already at step %d: there is nothing to train.", self.run.path, progress.step)
            if self.run.status()["state"] != "finished":  # it was killed after its last save
                with self.writer.alive(step=progress.step, dropped_steps=progress.dropped_steps):
                    self.writer.status["state"] = "finished"
            return self._result()
        self._log_start()
        self.sum_check.try_copies(self.data.train)
        with deferred_signals() as signals:
            self.writer.begin(self.record, progress.step)
            with (
                self.writer.alive(step=progress.step, dropped_steps=progress.dropped_steps),
                report_peer_failure(),
                self._saving_if_reward_fails(),
            ):
                steps = range(progress.step, self.stop_step)
                self.feed.prepare(self.run, steps, partial(self._stop_requested, signals))
                if progress.step == 0:
                    self._validate()
                self._run_steps(steps, signals)
                self.writer.status["state"] = self._result().state
            self.group.wait()  # so that no rank's next job reads the run before rank 0 has closed it
        if self.terminated or signal.SIGTERM in signals:
            raise TerminatedError(
                f"Terminated. Step {progress.step} is saved in {self.run.path}: resume from it."
            )
        return replace(self._result(), interrupted=bool(signals))

    @contextmanager
    def _saving_if_reward_fails(self) -> Iterator[None]:
        """Save the last step, without the description of the user's code: they must edit it to go on."""
        try:
            yield
        except RewardError as error:
            if not (step := self.progress.step):
                raise
            if not (self.checkpoint and checkpoint_step(self.checkpoint) == step):
                self._save()
            if not self.group.rank:
                amend_state(self._result().checkpoint, code=None)
            self.group.wait()
            raise RewardError(
                f"{error}\nStep {step} is saved in {self.run.path}. Fix the reward, and resume."
            ) from None

    def _log_start(self) -> None:
        settings, rank_slice, world = self.settings, self.engine.rank_slice, self.group.size
        processes = f", in {world} processes with {settings.parallel}" if world > 1 else ""
        logger.info("Training from step %d on %s%s.", self.progress.step, self.engine.accelerator, processes)
        count = settings.examples_per_step
        if not self.group.rank and rank_slice.size(count) * rank_slice.passes(count) * world > count:
            logger.warning(
                "A step's %d examples do not divide evenly among %d processes, so some will wait. "
                "Make grad_accum a multiple of %d.",
                *(count, world, world),
            )

    def _run_steps(self, numbers: range, signals: list[signal.Signals]) -> None:
        """Take steps, and log, validate and save after them, until the stop step or a request to stop."""
        settings, progress = self.settings, self.progress
        steps = train_steps(self.engine, self.feed.batches(numbers), numbers, self.hooks.before_step)
        bar = tqdm(
            total=settings.max_steps,
            initial=progress.step,
            unit="step",
            disable=True if self.group.rank else None,
        )
        with closing(steps), bar:
            while progress.step < self.stop_step:
                started = time.monotonic()
                self.writer.status["compiling"] = (
                    bool(self.engine.fast_path.compiled) and not self.has_updated
                )
                batch, update, hook_metrics = next(steps)
                self._count(batch, update)
                self.seconds += time.monotonic() - started
                fields = {**self.feed.log_fields(update.parts), "loss": update.loss}
                bar.set_postfix({n: f"{fields[n]:.3f}" for n in IN_BAR if n in fields}, refresh=False)
                bar.update()

                step, stopping = progress.step, self._stop_requested(signals)
                last, milestone = step == self.stop_step, self.hooks.is_milestone(step)
                if stopping or last or step % settings.log_every == 0:
                    self._log(update, batch, hook_metrics)
                if self.consecutive_drops >= MAX_CONSECUTIVE_DROPS:
                    raise self._divergence_error(
                        f"{MAX_CONSECUTIVE_DROPS} updates in a row had a non-finite loss or gradient"
                    )
                if stopping and not (last or milestone):
                    self._save_then_validate(signals)
                    return
                if last or milestone or step % settings.val_every == 0:
                    self._validate()
                if last and progress.val_loss is None and self.feed.has_val_loss:
                    raise self._divergence_error("the validation loss is not finite")
                save_due = milestone or step % settings.save_every == 0
                is_best = progress.val_loss is not None and progress.val_loss < self.lowest_saved
                if last or stopping or is_best or (save_due and not self.consecutive_drops):
                    self._save()
                if stopping:
                    return

    def _count(self, batch: Batch, update: Update) -> None:
        """Add a step to the counts of steps, tokens and dropped steps."""
        progress = self.progress
        if update.applied and not self.has_updated:
            self._check_first_update(update)
        progress.step, progress.val_loss = progress.step + 1, None
        if update.had_targets:
            progress.dropped_steps += not update.applied
            self.consecutive_drops = 0 if update.applied else self.consecutive_drops + (not update.rescaling)
        elif not self.warned_of_no_target:
            self.warned_of_no_target = True
            logger.warning(
                "Step %d has no target: every label in it is masked. Such steps change nothing, and their loss "
                "is logged as null. A longer context or a larger step makes them rarer.",
                progress.step,
            )
        tokens = int(self.group.sum(batch.count_tokens())[0])
        self.tokens += tokens
        progress.tokens = None if progress.tokens is None else progress.tokens + tokens
        self.writer.status.update(step=progress.step, dropped_steps=progress.dropped_steps, compiling=False)

    def _save_then_validate(self, signals: list[signal.Signals]) -> None:
        """End a run that was asked to stop. Saving comes first, since the job may be killed soon."""
        self._save()
        self._stop_requested(signals)  # sets `terminated` if a SIGTERM came during the save
        if not self.terminated:
            self._validate()
            if not self.group.rank:
                amend_state(self._result().checkpoint, val_loss=self.progress.val_loss)

    def _stop_requested(self, signals: list[signal.Signals]) -> bool:
        """Return True on every rank if any rank was asked to stop, so that all stop at the same step."""
        asked = bool(signals) or (not self.group.rank and self.run.stop_path.exists())
        stopping, terminated = self.group.sum(asked, signal.SIGTERM in signals)
        self.terminated = bool(terminated)
        return bool(stopping)

    def _check_first_update(self, update: Update) -> None:
        """Check a user's optimizer and loss, now that they have run once."""
        self.has_updated = True
        if self.engine.custom_optimizer:
            check_optimizer_state(self.engine)
        if self.progress.step == 0 and self.progress.val_loss:
            self.sum_check.check_first_loss(update.loss, self.progress.val_loss)

    def _log(self, update: Update, batch: Batch, hook_metrics: Mapping[str, float]) -> None:
        """Append this step's row to train_log.jsonl."""
        engine, speed, mfu = self.engine, self.tokens / self.seconds, None
        if self.peak_tflops and (flops := engine.model.flops_per_token(batch.tensors["input_ids"].shape[1])):
            mfu = round(speed * flops / (self.group.size * self.peak_tflops * 1e12), 5)
        self.tokens, self.seconds = 0, 0.0
        rate = learning_rate(self.progress.step, self.settings)
        self.writer.log(
            {
                **(first := {"step": self.progress.step, "loss": update.loss}),
                **{k: v for k, v in self.feed.log_fields(update.parts).items() if k not in first},
                "lr": rate * engine.rate_ratios[0] if engine.custom_optimizer else rate,
                "grad_norm": update.grad_norm,
                "tok_per_sec": round(speed, 1),
                **self._totals(),
                **memory.memory_in_use(engine.accelerator.device),
                "mfu": mfu,
                "dropped_steps": self.progress.dropped_steps,
                **hook_metrics,
            }
        )

    def _validate(self) -> None:
        row: dict[str, Any] = {"step": self.progress.step, **self.feed.validate()}
        loss = row.get("val_loss")
        self.progress.val_loss = loss if loss is not None and math.isfinite(loss) else None
        with self.engine.evaluating():
            metrics = as_metrics(self.hooks.on_validation(self.progress.step), row)
        if metrics or "val_loss" in row:
            self.writer.log(row | metrics | self._totals())

    def _totals(self) -> dict[str, float]:
        tokens = self.progress.tokens
        return {"elapsed_s": self._elapsed(), **({} if tokens is None else {"tokens": tokens})}

    def _save(self) -> None:
        self.progress.elapsed_s = self._elapsed()
        self.checkpoint = save_checkpoint(
            self.run, self.engine, self.data.tokenizer, self.progress, self.code()
        )
        if self.progress.val_loss is not None:
            self.lowest_saved = min(self.lowest_saved, self.progress.val_loss)
        if not self.group.rank:
            prune_checkpoints(self.run, self.settings.keep_last)
        self.group.wait()

    def _elapsed(self) -> float:
        return round(time.monotonic() - self.started, 3)

    def _divergence_error(self, cause: str) -> ForgeError:
        return ForgeError(
            f"{NOT_FINITE} {self.progress.step}: {cause}. Earlier checkpoints are whole. "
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


class _Hooks(NamedTuple):
    before_step: Callable[[int], Mapping[str, float]]
    on_validation: Callable[[int], Mapping[str, float]]
    is_milestone: Callable[[int], bool]


@contextmanager
def deferred_signals() -> Iterator[list[signal.Signals]]:
    """Collect Ctrl+C and SIGTERM in a list, so that a step can finish and be saved. A second Ctrl+C acts at once.

    A hang-up counts as SIGTERM, unless `nohup` has it ignored.
    """
    received: list[signal.Signals] = []

    def collect(number: int, _frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    # Only the main thread may set handlers. Stop a run in another thread with `Run.request_stop`.
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, collect) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
