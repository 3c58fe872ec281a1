"""Stacking examples into batches, ahead of time in worker processes.

With G examples in a step, step s + 1 takes examples [sG, (s + 1)G), however many ranks share it.
"""

import math
import os
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from forge_lab.data.examples import IGNORE, Example, Examples
from forge_lab.errors import ForgeError
from forge_lab.hardware.processes import Group
from forge_lab.models.logits import host_targets
from forge_lab.models.logits import target_positions as target_positions


class Batch(NamedTuple):
    """The examples of one step or validation. `tensors` are the objective's arguments, each [rows, tokens]."""

    tensors: dict[str, Tensor]
    target_count: int  # counted on the host, to avoid a wait for the GPU
    lengths: tuple[int, ...] = ()  # each row's length before padding; empty if all are equally long
    idling: bool = False  # a placeholder from `idle`

    def count_tokens(self) -> int:
        """Count the input tokens, without padding."""
        return 0 if self.idling else sum(self.lengths) or self.tensors["input_ids"].numel()

    def idle(self) -> "Batch":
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
            return _pad_and_stack(rows)
        return _pad_and_stack(
            next(rows for index in indices if (rows := _nonempty_rows(examples, [index])))
        ).idle()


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
    """Maps a step's number to this rank's batch."""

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
