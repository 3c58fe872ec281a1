"""The time to a validation loss on real text: the recipe and the speed of a step together."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.models import llama_twin, random_model
from forge_lab.benchmarks.results import Result, Timing, speed_up
from forge_lab.benchmarks.steps import PlainLoop, engine_for, first_batches, real_text, step_settings
from forge_lab.benchmarks.timing import agree, seconds_of
from forge_lab.recipes import modern
from forge_lab.settings import PretrainSettings, TrainSettings
from forge_lab.training.batches import make_batch
from forge_lab.training.engine import Engine
from forge_lab.training.optimizers import learning_rate

ADAMW_RATES = (5e-4, 1e-3, 2e-3)
LENGTHS = (0.2, 0.3, 0.4, 0.5, 0.7, 1.0)  # of our runs, as shares of the peer's steps
TARGET = 3
Curve = Iterator[tuple[float, float]]  # seconds of training, and the validation loss that they give


def time_to_loss(bench: Bench) -> Result:
    """Race the modern recipe, at its own rates, to the loss that AdamW reaches at the best of three.

    Every run completes its schedule, so ours is run at growing lengths until one reaches the goal. Compiling and
    validating are not timed.
    """
    if bench.quick:
        raise NotMeasuredError("quick leaves out the race")
    steps, rows = bench.size.race_steps, bench.size.batch
    config, data = real_text(bench)
    batches = first_batches(data.train, rows, steps)
    held_out = make_batch(data.val, range(min(max(rows, 16), len(data.val))))
    usual = step_settings(bench, rows)

    def peer() -> PlainLoop:
        return PlainLoop(bench, llama_twin(random_model(bench, config)), usual, compiled=True)

    def train(trainer: Engine | PlainLoop, settings: TrainSettings) -> tuple[float, float]:
        trainer.update(batches[0], 0.0)  # moves no weight, and compiles whatever is still to compile
        seconds = sum(
            seconds_of(bench, partial(trainer.update, batch, learning_rate(step, settings)))
            for step, batch in enumerate(batches[: settings.schedule_steps], 1)
        )
        return seconds, trainer.evaluate(held_out) / held_out.target_count

    def ours() -> Curve:
        yield 0.0, math.log(config.vocab_size)  # a head of zeros gives a uniform distribution
        for length in (math.ceil(share * steps) for share in LENGTHS):
            chosen = modern.default_settings(recipe := PretrainSettings(schedule_steps=length), config)
            shape = replace(config, tie_word_embeddings=chosen.pop("tie_embeddings"))
            settings = usual.replace(**chosen, **recipe.planned())
            yield train(engine_for(modern.initialise(random_model(bench, shape)), settings), settings)

    # The recipes start from different weights, so the two loops are compared on the usual ones.
    expected = peer().update(batches[0], 0.0)[:2]
    found = engine_for(random_model(bench, config), usual).update(batches[0], 0.0)[:2]
    difference = agree(found, expected, bench.tolerance)
    cosine = usual.replace(schedule="cosine", schedule_steps=steps, warmup_steps=steps // 10)
    runs = {rate: train(peer(), cosine.replace(max_lr=rate, min_lr=rate / 10)) for rate in ADAMW_RATES}
    goal, peer_seconds, peer_rate = min(
        (loss, seconds, rate) for rate, (seconds, loss) in runs.items() if math.isfinite(loss)
    )

    name, seconds = "ours, the modern recipe", crossing(ours(), goal)
    arrived = math.isfinite(seconds)
    mine = (
        Timing(name, seconds, [seconds])
        if arrived
        else Timing(name, reason=f"it did not get there in {steps} steps")
    )
    name = f"transformers + torch.compile, adamw at {peer_rate}"
    theirs = Timing(name, peer_seconds, [peer_seconds], difference=difference)
    figure = speed_up(mine, [theirs], TARGET, applies=bench.full_size)
    if not arrived and bench.full_size:
        figure.verdict = "missed"
    tokens = batches[0].count_tokens()
    work = f"to a validation loss of {goal:.3f}, the peer's best in {steps} steps of {tokens:,} tokens"
    return Result(work, [mine, theirs], [figure])


def crossing(curve: Curve, goal: float) -> float:
    """Return the seconds at which the loss reaches the goal, interpolated linearly. Infinite if it never does."""
    then, higher = next(curve)
    for seconds, loss in curve:
        if loss <= goal < higher:
            return then + (seconds - then) * (higher - goal) / (higher - loss)
        then, higher = seconds, loss
    return math.inf
