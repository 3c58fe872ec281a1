"""A training step, ours and that of a plain loop over transformers, on the same batches."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab.benchmarks.bench import Bench
from forge_lab.benchmarks.timing import Found, Noisy, Variant
from forge_lab.data.examples import IGNORE, Example, Examples, TrainingData
from forge_lab.data.windows import next_token_data
from forge_lab.models import ModelConfig
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import Batch, make_batch
from forge_lab.training.engine import Engine
from forge_lab.training.objectives import CrossEntropy

# At random weights the loss and the norm hardly depend on attention. This gradient does, and it passes every layer.
PROBED = "layers.0.self_attn.q_proj.weight"


@dataclass(frozen=True)
class Shiftable:
    """Examples without their last target, which transformers lacks: it shifts the row to get its targets."""

    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        example = self.examples[index]
        targets = example.targets.copy()
        targets[-1] = IGNORE
        return Example(example.input_ids, targets)


def real_text(bench: Bench) -> tuple[ModelConfig, TrainingData]:
    """Return the config of the model that is trained, and its examples."""
    config = bench.size.trained
    data = next_token_data(bench.shards, config.max_position_embeddings, bench.workspace.seed)
    config = replace(config, vocab_size=max(config.vocab_size, data.vocab_size))
    return config, replace(data, train=Shiftable(data.train), val=Shiftable(data.val))


def first_batches(examples: Examples, size: int, count: int) -> list[Batch]:
    """Build the first `count` batches of `size` examples ahead of the timing, as a trainer's workers would."""
    return [make_batch(examples, range(step * size, (step + 1) * size)) for step in range(count)]


def step_settings(bench: Bench, batch_size: int, grad_accum: int = 1, **more: Any) -> TrainSettings:
    """Return the defaults of `fit` at a constant rate, with `more` applied. The smoke size does not compile."""
    return TrainSettings(
        batch_size=batch_size,
        grad_accum=grad_accum,
        device=bench.device.type,
        dtype="bf16" if bench.dtype == torch.bfloat16 else "fp32",
        seed=bench.workspace.seed,
        compile=False if bench.smoke else None,
        warmup_steps=0,
        min_lr=3e-4,
    ).replace(**more)


class PlainLoop:
    """The usual training loop over transformers: autocast, the model's own loss, clipping and fused AdamW."""

    def __init__(self, bench: Bench, model: Any, settings: TrainSettings, *, compiled: bool = False) -> None:
        self.model, self._settings = model, settings
        self._accelerator = Accelerator(bench.device, bench.dtype, compiled)
        self._forward = bench.compiled(model) if compiled else model
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        embedding = model.get_input_embeddings().weight
        groups: list[dict[str, Any]] = [
            {"params": [w for w in self._trained if w.ndim > 1 and w is not embedding]},
            {"params": [w for w in self._trained if w.ndim == 1 or w is embedding], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, betas=(0.9, 0.95), weight_decay=settings.weight_decay, fused=True
        )

    def update(self, batch: Batch, rate: float) -> list[float]:
        """Make one step at this learning rate, and return the loss and the gradient's norm."""
        self.model.train()
        total = torch.zeros((), device=self._accelerator.device)
        for ids in self._rows(batch):
            loss = self._loss(self._forward, ids) / self._settings.grad_accum
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(self._trained, self._settings.grad_clip)
        found = torch.stack([total, norm]).tolist()  # before the step, which the next batch can then overlap
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return found

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        """Return the summed loss, as `Engine` gives it."""
        self.model.eval()
        return sum(float(self._loss(self.model, ids)) * ids[:, 1:].numel() for ids in self._rows(batch))

    def _rows(self, batch: Batch) -> Iterator[Tensor]:
        return (
            part["input_ids"] for part in batch.split(self._settings.batch_size, self._accelerator.device)
        )

    def _loss(self, forward: Any, ids: Tensor) -> Tensor:
        with self._accelerator.autocast():
            return forward(input_ids=ids, labels=ids, use_cache=False).loss


def engine_for(model: Any, settings: TrainSettings) -> Engine:
    return Engine(CrossEntropy(model), settings, Accelerator.choose(settings))


def stepping(trainer: Engine | PlainLoop, batches: Sequence[Batch], floor_seconds: float) -> Variant:
    """Return a `Variant` that runs one update. It is checked by its first loss, norm and `PROBED` gradient."""
    model = trainer.objective if isinstance(trainer, Engine) else trainer.model
    endless = itertools.cycle(batches)

    def holds() -> list[Tensor]:
        states = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
        return [*model.parameters(), *states]

    last: list[float] = []

    def run() -> None:
        last[:] = trainer.update(next(endless), 1e-4)[:2]

    def check() -> Found:
        """Read the gradient from the optimizer: after one update, the first moment is a fixed share of it."""
        probed = [w for name, w in model.named_parameters() if name.endswith(PROBED) and w.requires_grad]
        return [*last, *(Noisy(_first_gradient(trainer.optimizer, weight)) for weight in probed)]

    return Variant(run, check, holds, floor_seconds)


def _first_gradient(optimizer: torch.optim.Optimizer, weight: Tensor) -> Tensor:
    [group] = (group for group in optimizer.param_groups if any(held is weight for held in group["params"]))
    state = optimizer.state[weight]
    if "exp_avg" in state:
        return state["exp_avg"] / (1 - group["betas"][0])
    return state["momentum_buffer"] / (1 - group["momentum"])
