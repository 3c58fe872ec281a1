"""The cases that time training steps: ours, and those of a plain loop over transformers, on the same batches."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import forge_lab as fl
from forge_lab.benchmarks.harness import (
    Bench,
    Contender,
    Figure,
    Found,
    Noisy,
    NotMeasuredError,
    Result,
    Timing,
    agree,
    compare,
    peak_bytes,
    ratios,
)
from forge_lab.benchmarks.models import (
    Shiftable,
    describe,
    liger_patches,
    llama_twin,
    random_model,
    real_text,
    round_weights,
    step_settings,
)
from forge_lab.data.diffusion import MaskedExamples
from forge_lab.data.examples import Examples, SyntheticExamples
from forge_lab.models import Transformer
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.models.ternary import ternarize
from forge_lab.settings import TrainSettings, TuneSettings
from forge_lab.training import CrossEntropy, validation_loss
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.loop import Batch, Engine, make_batch
from forge_lab.training.optimizers import learning_rate

# At random weights the loss and the norm hardly depend on attention. This gradient does, and it passes every layer.
PROBED = "layers.0.self_attn.q_proj.weight"
SMALL_CARD_GB = 3.5  # of a 4 GB card. The driver and the libraries take the rest, which torch does not count
ADAMW_RATES = (0.015, 0.025, 0.04)  # over the root of the width. The second is the classic recipe's
TIMED_STEPS = 40
RACE_LENGTHS = (0.3, 0.4, 0.5, 0.7, 1.0)  # of our runs, as shares of the peer's steps
Curve = Iterator[tuple[float, float]]  # seconds of training, and the validation loss that they give


def pretrain(bench: Bench) -> Result:
    """Time a pretraining step against transformers: compiled, with Liger-Kernel, and eager."""
    step = _Pretraining(bench, bench.size.batch)
    builders: dict[str, Callable[[], Contender]] = {
        "ours": step.ours,
        "transformers + torch.compile": partial(step.transformers, compiled=True),
        "transformers + Liger-Kernel": step.liger,
        "transformers, eager": step.transformers,
    }
    return compare(bench, step.work, builders)


def muon_step(bench: Bench) -> Result:
    """Time the `gpu` preset's step, with Muon, against compiled transformers with the cheaper AdamW."""
    step = _Pretraining(bench, bench.size.batch, 2)
    builders = {
        "ours, Muon": partial(step.ours, optimizer="muon"),
        "transformers + torch.compile, AdamW": partial(step.transformers, compiled=True),
    }
    return compare(bench, step.work, builders)


def accumulation(bench: Bench) -> Result:
    """Time a step of small micro-batches against eager transformers. Ours may run several as one."""
    step = _Pretraining(bench, bench.size.small_batch, bench.size.batch // bench.size.small_batch)
    return compare(bench, step.work, {"ours": step.ours, "transformers, eager": step.transformers})


def small_card(bench: Bench) -> Result:
    """Measure a step's peak memory with the allocator limited to a 4 GB card's, so that fragmentation counts."""
    step = _Pretraining(bench, bench.size.small_batch)
    if bench.on_gpu:
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(bench.device).total_memory
        room = SMALL_CARD_GB * 1e9 + torch.cuda.memory_reserved(bench.device)  # the libraries' workspaces
        torch.cuda.set_per_process_memory_fraction(min(room / total, 1.0))
    try:
        result = compare(
            bench, step.work, {"ours, grad_checkpoint": partial(step.ours, grad_checkpoint=True)}
        )
    finally:
        if bench.on_gpu:
            torch.cuda.set_per_process_memory_fraction(1.0)
    if result.ways[0].seconds and (peak := result.ways[0].peak_bytes):
        result.figures.append(Figure("peak memory", peak / 1e9, " GB"))
    return result


def qat(bench: Bench) -> Result:
    """Time a ternary step against a dense one, whose weights are rounded so that only the activations differ."""
    step = _Pretraining(bench, bench.size.batch)
    builders = {"ours": partial(step.ours, ternarize), "a dense step": partial(step.ours, round_weights)}
    return compare(bench, step.work, builders, tolerance=0.1)


def block_training(bench: Bench) -> Result:
    """Time a block-diffusion step against a next-token step. At the same random weights, their losses are alike."""
    size, (config, data) = bench.size, real_text(bench)
    mask_id = config.vocab_size - 1  # a new id would give the head an odd size, which a GPU multiplies slowly

    def contender(examples: Examples, **changes: Any) -> Contender:
        engine = _engine(random_model(bench, replace(config, **changes)), step_settings(bench, size.batch))
        return replace(_stepping(engine, _batches(examples, size.batch, 8)), check=lambda found: found[:1])

    noised = MaskedExamples(data.train, mask_id, bench.workspace.seed, block_size=size.block)
    builders = {
        "ours": partial(contender, noised, mask_token_id=mask_id, block_size=size.block),
        "a next-token step": partial(contender, data.train),
    }
    work = f"a step on {size.batch} × {config.max_position_embeddings} tokens, in blocks of {size.block}"
    return compare(bench, work, builders, tolerance=0.1)


def lora(bench: Bench) -> Result:
    """Time a LoRA step against PEFT. Rows have one length, and dropout is off so that the results can be compared."""
    rows, length = bench.size.tuned_tokens
    frozen = random_model(bench, bench.size.large, bench.dtype)
    settings = TuneSettings(**step_settings(bench, rows).given(), lora_targets="attention")
    batches = _batches(Shiftable(SyntheticExamples(frozen.vocab_size, length, [settings.seed])), rows, 4)
    multiplied = frozen.count_parameters() - frozen.model.embed_tokens.weight.numel()
    attention = 6 * frozen.config.num_hidden_layers * frozen.config.hidden_size * length
    floor = bench.floor(flops=(4 * multiplied + attention) * rows * length)
    compiling: list[Figure] = []

    def new_engine() -> Engine:
        network = llama_twin(frozen).requires_grad_(False)
        return _engine(
            LoraModel(ModelFiles("random", Path()), settings, bench.device, bench.dtype, network), settings
        )

    def ours() -> Contender:
        compiling.extend(_cost_of_compiling(bench, new_engine()))
        return _stepping(new_engine(), batches, floor)

    def peft() -> Contender:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        )
        network = llama_twin(frozen)
        torch.manual_seed(settings.seed)  # the same adapter as ours
        return _stepping(PlainLoop(bench, get_peft_model(network, config), settings), batches, floor)

    work = f"a step at rank {settings.lora_rank} on {describe(frozen)}, {rows} × {length} tokens"
    result = compare(bench, work, {"ours": ours, "PEFT, eager": peft})
    return replace(result, figures=result.figures + compiling)


def _cost_of_compiling(bench: Bench, engine: Engine) -> list[Figure]:
    """Time the first step on rows of uneven length, and count the compiles that further lengths cause."""
    rows, length = bench.size.tuned_tokens

    def step(longest: int) -> None:
        examples = [
            SyntheticExamples(bench.size.large.vocab_size, longest - row, [0])[row] for row in range(rows)
        ]
        engine.update(make_batch(examples, range(rows)), 0.0)

    first = bench.seconds(partial(step, length - 1)) if engine.fast_path.compiled else 0
    if not engine.fast_path.compiled:  # perhaps it has just failed, which the case's warnings then say
        return []
    compiles: list[None] = []
    engine.fast_path.compiled.on_compile = lambda: compiles.append(None)
    for longest in (length // 2, length // 2 + 3, length):
        step(longest)
    return [Figure("first step", first, " s"), Figure("compiles for three more lengths", len(compiles), "")]


def time_to_loss(bench: Bench) -> Result:
    """Race `pretrain` with the modern recipe to the loss that AdamW reaches at the best of three rates.

    Every run completes its schedule, so ours is run at growing lengths until one reaches the goal. A run's time is
    its steps times its median step, without compiling and validating. AdamW's losses come from our own loop, which
    is checked against the peer's and is quicker. On a CPU the peer is eager, as transformers' Trainer is.
    """
    if bench.quick:
        raise NotMeasuredError("quick leaves out the race")
    steps, rows, (config, data) = bench.size.race_steps, bench.size.batch, real_text(bench)
    batches = _batches(data.train, rows, steps)
    usual = step_settings(bench, rows, val_examples=min(16 if bench.smoke else 128, len(data.val)))
    tokens = batches[0].count_tokens()

    def adamw(rate: float) -> tuple[float, float]:
        """Return the validation loss at this rate, and the rate."""
        cosine = {"schedule": "cosine", "schedule_steps": steps, "warmup_steps": steps // 10}
        settings = usual.replace(**cosine, max_lr=rate, min_lr=rate / 10)
        engine = _engine(model := random_model(bench, config), settings)
        for step, batch in enumerate(batches, 1):
            engine.update(batch, learning_rate(step, settings))
        return validation_loss(model, data, settings), rate

    def peer(rate: float) -> Timing:
        loop = PlainLoop(bench, llama_twin(random_model(bench, config)), usual, compiled=bench.on_gpu)
        first = loop.update(batches[0], 0.0)  # moves no weight, and compiles
        found = _engine(random_model(bench, config), usual).update(batches[0], 0.0)[:2]
        times = [bench.seconds(partial(loop.update, batch, rate / 10)) for batch in batches[:TIMED_STEPS]]
        name = f"transformers{' + torch.compile' if bench.on_gpu else ', eager'}, AdamW at {rate:.2g}"
        seconds = steps * statistics.median(times)
        return Timing(name, seconds, [seconds], difference=agree(found, first, bench.tolerance))

    def ours() -> Curve:
        yield 0.0, math.log(config.vocab_size)  # a head of zeros gives a uniform distribution
        flags = {
            name: getattr(usual, name) for name in ("device", "dtype", "seed", "compile", "val_examples")
        }
        flags |= {"data_dir": bench.shards.path, "context": config.max_position_embeddings, "log_every": 1}
        train = partial(fl.pretrain, recipe="modern", batch_size=rows, grad_accum=1, **flags)
        for length in (math.ceil(share * steps) for share in RACE_LENGTHS):
            with TemporaryDirectory() as folder:
                replace(config, tie_word_embeddings=False).save_pretrained(Path(folder))
                done = train(run_dir=f"{folder}/run", config=f"{folder}/config.json", max_steps=length)
                assert done  # only a detached run gives none
                rate = statistics.median(row["tok_per_sec"] for row in done.run.rows("loss")[1:])
                yield length * tokens / rate, done.run.rows("val_loss")[-1]["val_loss"]

    runs = (adamw(rate / config.hidden_size**0.5) for rate in ADAMW_RATES)
    goal, rate = min(run for run in runs if math.isfinite(run[0]))
    theirs = peer(rate)
    if math.isfinite(seconds := crossing(ours(), goal)):
        mine = Timing("ours", seconds, [seconds])
    else:
        mine = Timing("ours", reason=f"it did not get there in {steps} steps")
    work = f"to a validation loss of {goal:.3f}, the peer's best in {steps} steps of {tokens:,} tokens"
    return Result(work, [mine, theirs], ratios([mine, theirs]))


def crossing(curve: Curve, goal: float) -> float:
    """Return the seconds at which the loss reaches the goal, interpolated linearly. Infinite if it never does."""
    then, higher = next(curve)
    for seconds, loss in curve:
        if loss <= goal < higher:
            return then + (seconds - then) * (higher - goal) / (higher - loss)
        then, higher = seconds, loss
    return math.inf


class _Pretraining:
    """The contenders for one pretraining step. All start from the same weights and see the same rows."""

    def __init__(self, bench: Bench, batch_size: int, grad_accum: int = 1) -> None:
        self.bench, self.settings = bench, step_settings(bench, batch_size, grad_accum)
        self.config, data = real_text(bench)
        self.batches = _batches(data.train, batch_size * grad_accum, 8)
        context, model = self.config.max_position_embeddings, random_model(bench, self.config)
        # A causal model needs half of the attention that `flops_per_token` counts.
        self.floor = bench.floor(flops=model.flops_per_token(context // 2) * self.batches[0].count_tokens())
        times = f", {grad_accum} times over" if grad_accum > 1 else ""
        self.work = f"a step of {describe(model)} on {batch_size} × {context} tokens{times}"

    def ours(
        self, change: Callable[[Transformer], Transformer] = lambda model: model, **more: Any
    ) -> Contender:
        engine = _engine(change(random_model(self.bench, self.config)), self.settings.replace(**more))
        return _stepping(engine, self.batches, self.floor)

    def transformers(self, *, compiled: bool = False) -> Contender:
        model = llama_twin(random_model(self.bench, self.config))
        return _stepping(
            PlainLoop(self.bench, model, self.settings, compiled=compiled), self.batches, self.floor
        )

    def liger(self) -> Contender:
        if not self.bench.on_gpu:
            raise NotMeasuredError("Liger-Kernel needs a GPU")
        patched = liger_patches()
        with patched():
            loop = PlainLoop(self.bench, llama_twin(random_model(self.bench, self.config)), self.settings)
        loop.update = patched()(loop.update)  # type: ignore[method-assign]
        return _stepping(loop, self.batches, self.floor)


class PlainLoop:
    """The usual training loop over transformers: autocast, the model's own loss, clipping and fused AdamW."""

    def __init__(self, bench: Bench, model: Any, settings: TrainSettings, *, compiled: bool = False) -> None:
        self.model, self._bench, self._settings = model.train(), bench, settings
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
        device, dtype = self._bench.device, self._bench.dtype
        total = torch.zeros((), device=device)
        for part in batch.split(self._settings.batch_size, device):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                output = self._forward(input_ids=part["input_ids"], labels=part["input_ids"], use_cache=False)
            loss = output.loss / self._settings.grad_accum
            del output  # its logits would otherwise live through the backward pass
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(self._trained, self._settings.grad_clip)
        found = torch.stack([total, norm]).tolist()  # before the step, which the next batch can then overlap
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return found


def _engine(model: nn.Module, settings: TrainSettings) -> Engine:
    return Engine(CrossEntropy(model), settings, Accelerator.choose(settings))


def _batches(examples: Examples, size: int, count: int) -> list[Batch]:
    """Build the first `count` batches of `size` examples ahead of the timing, as a trainer's workers would."""
    return [make_batch(examples, range(step * size, (step + 1) * size)) for step in range(count)]


def _stepping(trainer: Engine | PlainLoop, batches: Sequence[Batch], floor: float | None = None) -> Contender:
    """Return a contender that runs one update. It is checked by its first loss, norm and `PROBED` gradient."""
    model, optimizer = trainer.objective if isinstance(trainer, Engine) else trainer.model, trainer.optimizer
    endless = itertools.cycle(batches)

    def run() -> Sequence[float]:
        return trainer.update(next(endless), 1e-4)[:2]

    def check(found: Sequence[float]) -> Found:
        probed = [w for name, w in model.named_parameters() if name.endswith(PROBED) and w.requires_grad]
        return [*found, *(Noisy(_first_gradient(optimizer, weight)) for weight in probed)]

    def memory() -> int:
        held = [
            *model.parameters(),
            *(tensor for state in optimizer.state.values() for tensor in state.values()),
        ]
        return peak_bytes(held[0].device, run, held)

    return Contender(run, check, memory, floor)


def _first_gradient(optimizer: torch.optim.Optimizer, weight: Tensor) -> Tensor:
    """Read the gradient from the optimizer: after one update, the first moment is a fixed share of it."""
    [group] = (group for group in optimizer.param_groups if any(held is weight for held in group["params"]))
    state = optimizer.state[weight]
    if "exp_avg" in state:
        return state["exp_avg"] / (1 - group["betas"][0])
    return state["momentum_buffer"] / (1 - group["momentum"])
