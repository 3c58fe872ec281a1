"""The training loop: take a step's examples, run them forward and backward, and update the weights.

Read `train_steps`, and then `Engine.update`. trainer.py logs, validates and saves between the steps.
"""

from __future__ import annotations

import math
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from forge_lab.data.examples import IGNORE, Example, Examples
from forge_lab.errors import ForgeError
from forge_lab.hardware.processes import Group
from forge_lab.models import as_model
from forge_lab.models.logits import host_targets
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator, FastPath
from forge_lab.training.checks import PathChecks
from forge_lab.training.objectives import CrossEntropy, has_custom_loss, loss_parts
from forge_lab.training.optimizers import (
    OptimizerFactory,
    build_custom_optimizer,
    build_optimizer,
    learning_rate,
)
from forge_lab.training.parallel import Replicated, Sharded, full_tensor


def train_steps(
    engine: Engine,
    batches: Generator[Batch, None, None],
    steps: range,
    before_step: Callable[[int], Mapping[str, float]],
) -> Generator[tuple[Batch, Update, Mapping[str, float]], None, None]:
    """Train on one of `batches` at each step, and yield it, the step's outcome and what `before_step` returned.

    `steps` counts from 0, and `before_step` and the schedule count from 1.
    """
    with closing(batches):
        for step, batch in zip(steps, batches, strict=False):
            metrics = before_step(step + 1)
            yield batch, engine.update(batch, learning_rate(step + 1, engine.settings), step), metrics


class Update(NamedTuple):
    """The outcome of one step."""

    loss: float
    grad_norm: float  # before clipping
    applied: bool
    rescaling: bool  # dropped only because fp16's loss scale was too high; the scaler then lowers it
    parts: Mapping[str, float] = {}  # the named terms of a custom loss, each a mean over the targets
    had_targets: bool = True


class Engine:
    """An objective on its device, with its optimizer and loss scaler.

    Args:
        objective: The model and its loss. It is moved to the device, or sharded, in place.
        settings: The batch size, the optimizer, clipping and the kind of parallelism.
        accelerator: The device, the precision, and whether to compile.
        group: The ranks that share each step. Each rank passes in its own slice of a batch, and gets back the
            loss of the full batch.
        optimizer: Builds an optimizer from the model, in place of the one that the settings name.
        checkpoint: A folder to load the model's weights from.
    """

    def __init__(
        self,
        objective: CrossEntropy,
        settings: TrainSettings,
        accelerator: Accelerator,
        group: Group | None = None,
        *,
        optimizer: OptimizerFactory | None = None,
        checkpoint: Path | None = None,
    ) -> None:
        self.objective, self.accelerator, self.settings = objective, accelerator, settings
        self.model, self.group = as_model(objective.model), group or Group()
        self.model.set_grad_checkpoint(settings.grad_checkpoint)
        self.rank_slice = RankSlice(settings.batch_size, self.group)
        strategy = Sharded if settings.parallel == "fsdp" and self.group.size > 1 else Replicated
        self.strategy = strategy(objective, accelerator, self.group, checkpoint)
        self.fast_path = FastPath(objective, settings, accelerator, self.group)
        self.checks = PathChecks()

        self.custom_optimizer = optimizer is not None
        self.optimizer = (
            build_custom_optimizer(optimizer, objective)
            if optimizer
            else build_optimizer(objective, settings)
        )
        self.rate_ratios = [float(group["lr"]) / settings.max_lr for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(
            accelerator.device.type, enabled=accelerator.dtype == torch.float16
        )

    def update(self, batch: Batch, rate: float, step: int = 0) -> Update:
        """Make one optimizer step. It is skipped if there is no target, or if the loss or gradient is not finite.

        Args:
            batch: This rank's examples of the step.
            rate: The schedule's learning rate. Each parameter group gets its own rate times `rate / max_lr`.
            step: The number of steps so far, which seeds dropout.
        """
        [target_count] = self.group.sum(batch.target_count)
        if not target_count:
            return Update(math.nan, math.nan, applied=False, rescaling=False, had_targets=False)
        accumulate = partial(self._accumulate, batch, target_count, step)
        totals = self.fast_path.run(accumulate, batch.tensors["input_ids"].shape[1], batch.lengths)
        self.scaler.unscale_(self.optimizer)
        weights = [w for group in self.optimizer.param_groups for w in group["params"] if w.grad is not None]
        norm = get_total_norm([weight.grad for weight in weights])
        if self.settings.grad_clip:
            clip_grads_with_norm_(weights, self.settings.grad_clip, norm)
        # This is the only point at which a step waits for the GPU.
        grad_norm, *values = torch.stack([full_tensor(norm), *totals.values()]).tolist()
        parts = self._sum_over_ranks(dict(zip(totals, values, strict=True)))
        loss = parts.pop("loss")

        applied = math.isfinite(loss) and math.isfinite(grad_norm)
        if applied:
            for group, ratio in zip(self.optimizer.param_groups, self.rate_ratios, strict=True):
                group["lr"] = rate * ratio
            self.optimizer.step()
        rescaling = not applied and math.isfinite(loss) and self.scaler.get_scale() > 1
        self.scaler.update()
        self.objective.zero_grad()
        return Update(loss, grad_norm, applied, rescaling, parts)

    def _accumulate(self, batch: Batch, target_count: float, step: int, rows: int) -> dict[str, Tensor]:
        """Run forward and backward over the micro-batches, `rows` at a time, so that the gradients add up.

        Returns this rank's sum of each loss term, divided by the step's `target_count`.
        """
        device, (rank, world) = self.accelerator.device, self.group
        self.objective.train()
        self.objective.zero_grad()
        totals: dict[str, Tensor] = {}
        count = batch.shared or self.settings.examples_per_step
        micro_batches = self.rank_slice.split(batch, rows, count, device)
        self.checks.before_step(self, micro_batches, self.fast_path.lengths_vary)
        with self.fast_path.active(self.fast_path.lengths_vary):
            for number, micro_batch in enumerate(micro_batches):
                with (
                    seeded_rng(device, self.settings.seed, step, number * world + rank),
                    self.strategy.accumulating(last=number == len(micro_batches) - 1),
                    self.accelerator.cpu_kernels(),
                ):
                    with self.accelerator.autocast():
                        sums = loss_parts(self.strategy.forward(**micro_batch))
                    means = {name: part / target_count for name, part in sums.items()}
                    # DDP and FSDP2 average the ranks' gradients. Multiplying by `world` makes that a sum.
                    self.scaler.scale(means["loss"] * world).backward()
                for name, mean in means.items():
                    totals[name] = totals.get(name, 0) + mean.detach().to(device, torch.float32)
        return totals

    def _sum_over_ranks(self, parts: dict[str, float]) -> dict[str, float]:
        if not has_custom_loss(self.objective):
            return {"loss": self.group.sum(parts["loss"])[0]}
        ranks = self.group.gather(parts)  # a custom loss may return other terms on another rank
        return {name: sum(each.get(name, 0) for each in ranks) for own in ranks for name in own}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enter evaluation mode, without gradients. Validation is too short to be worth compiling."""
        self.objective.eval()
        with torch.no_grad(), self.strategy.evaluating(), self.accelerator.cpu_kernels():
            yield


@contextmanager
def seeded_rng(device: torch.device, *keys: int) -> Iterator[None]:
    """Seed the device's generator from `keys`, and restore it afterwards.

    Dropout then depends only on the micro-batch: not on its rank, nor on where the run was resumed.
    """
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index or 0] if on_gpu else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))
    try:
        yield
    finally:
        generator.set_state(before)


class Batch(NamedTuple):
    """The examples of one step or validation. `tensors` are the objective's arguments, each [rows, tokens]."""

    tensors: dict[str, Tensor]
    target_count: int  # what the summed loss is divided by. Counted on the host, to avoid a wait for the GPU
    lengths: tuple[int, ...] = ()  # each row's length before padding; empty if all are equally long
    idling: bool = False  # a placeholder from `idle`
    shared: int = 0  # the examples of all ranks, if a `RankSlice` chose these

    def count_tokens(self) -> int:
        """Count the input tokens, without padding."""
        return 0 if self.idling else sum(self.lengths) or self.tensors["input_ids"].numel()

    def idle(self) -> Batch:
        """Return one row without targets. A rank that has no example runs it, to join the collectives."""
        tensors = {name: tensor[:1] for name, tensor in self.tensors.items()}
        return Batch(tensors | {"targets": torch.full_like(tensors["targets"], IGNORE)}, 0, idling=True)

    def split(self, size: int, device: torch.device) -> Iterator[dict[str, Tensor]]:
        """Yield micro-batches of `size` rows on the device, each cut to its own longest row."""
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}
        for start in range(0, len(moved["input_ids"]), size):
            longest = max(self.lengths[start : start + size], default=None)
            part = (slice(start, start + size), slice(longest))
            # Copied: a compiled step would be compiled again for a view with other strides.
            inputs = {name: x[part].clone(memory_format=torch.contiguous_format) for name, x in moved.items()}
            host_targets[inputs["targets"]] = self.tensors["targets"][part]
            yield inputs


class RankSlice(NamedTuple):
    """Splits a step's examples across ranks: micro-batch i goes to rank i % world_size.

    The micro-batches are the same as in a single process, unless they must shrink to give each rank one.
    """

    batch_size: int
    group: Group

    def size(self, count: int) -> int:
        """Return the rows in a micro-batch, when `count` examples are split."""
        return min(self.batch_size, math.ceil(count / self.group.size))

    def passes(self, count: int) -> int:
        """Return the micro-batches that every rank runs, when `count` examples are split."""
        return math.ceil(count / (self.size(count) * self.group.size))

    def batch(self, examples: Examples, indices: range) -> Batch:
        """Return this rank's examples among `indices`, or an idle batch if it gets none."""
        size, (rank, world) = self.size(len(indices)), self.group
        if rows := _nonempty_rows(
            examples, (i for place, i in enumerate(indices) if place // size % world == rank)
        ):
            return _pad_and_stack(rows)._replace(shared=len(indices))
        first = next(rows for index in indices if (rows := _nonempty_rows(examples, [index])))
        return _pad_and_stack(first).idle()._replace(shared=len(indices))

    def split(self, batch: Batch, rows: int, count: int, device: torch.device) -> list[dict[str, Tensor]]:
        """Split this rank's share of `count` examples into micro-batches on the device, of `rows` rows in one process.

        A rank that has fewer than the others adds some without targets, since all must join each collective.
        """
        if self.group.size == 1:
            return list(batch.split(rows, device))
        own = list(batch.split(self.size(count), device))
        return own + [next(batch.idle().split(1, device)) for _ in range(self.passes(count) - len(own))]


def make_batch(examples: Examples, indices: Iterable[int]) -> Batch:
    """Stack examples, leaving out empty ones. Rows are padded on the right, which suits causal models only."""
    return _pad_and_stack(_nonempty_rows(examples, indices))


def _nonempty_rows(examples: Examples, indices: Iterable[int]) -> list[Example]:
    return [row for index in indices if len((row := examples[index]).input_ids)]


def _pad_and_stack(rows: list[Example]) -> Batch:
    lengths = tuple(len(row.input_ids) for row in rows)
    tensors = {
        name: pad_sequence(
            [torch.tensor(getattr(row, name)) for row in rows],
            batch_first=True,
            padding_value=IGNORE if name == "targets" else 0,
        )
        for name, value in rows[0]._asdict().items()
        if value is not None
    }
    return Batch(tensors, int((tensors["targets"] != IGNORE).sum()), lengths if len(set(lengths)) > 1 else ())


def step_batches(
    examples: Examples,
    size: int,
    steps: range,
    *,
    num_workers: int,
    pin_memory: bool,
    rank_slice: RankSlice | None = None,
) -> Generator[Batch, None, None]:
    """Yield each step's batch. The workers end when the generator is closed.

    Args:
        examples: The training examples.
        size: The examples in one step, over all ranks.
        steps: The steps' numbers, counted from 0.
        num_workers: Processes that prepare batches. With 0, this process does.
        pin_memory: Pin the tensors, for a faster copy to a GPU.
        rank_slice: Selects this rank's examples. By default all are taken.
    """
    loader = DataLoader(
        _StepDataset(examples, size, rank_slice or RankSlice(size, Group())),
        batch_size=None,
        sampler=steps,
        num_workers=min(num_workers, os.cpu_count() or 1),
        # A spawned worker would import from the current folder. Python 3.14 no longer forks by default.
        multiprocessing_context="fork" if num_workers and sys.platform == "linux" else None,
        pin_memory=pin_memory,
        worker_init_fn=_leave_process_group,
        generator=torch.Generator(),  # leaves the global generator alone
    )
    for batch in loader:
        if isinstance(batch, ForgeError):
            raise batch
        yield batch


class _StepDataset(Dataset):
    """Maps a step's number to this rank's batch. With G examples a step, step s takes [sG, (s + 1)G) on any ranks."""

    def __init__(self, examples: Examples, size: int, rank_slice: RankSlice) -> None:
        self._examples, self._size, self._rank_slice = examples, size, rank_slice

    def __getitem__(self, step: int) -> Batch | ForgeError:
        try:
            return self._rank_slice.batch(self._examples, range(step * self._size, (step + 1) * self._size))
        except ForgeError as error:  # return it: if raised, the user would see the worker's traceback
            return error


def _leave_process_group(_worker: int) -> None:
    """Shield a worker from signals to the whole job, so that the trainer can finish its step."""
    os.setpgrp()  # Ctrl+C and a hang-up go to the group
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and systemd send this to every process
