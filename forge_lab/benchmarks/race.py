"""The time to a validation loss on real text: the optimizer and the speed of a step together."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.models import llama_twin, random_model
from forge_lab.benchmarks.results import Result, Timing, speed_up
from forge_lab.benchmarks.steps import PlainLoop, engine_for, first_batches, real_text, step_settings
from forge_lab.benchmarks.timing import agree, seconds_of
from forge_lab.training.batches import make_batch
from forge_lab.training.engine import Engine

RATES = {"adamw": (5e-4, 1e-3, 2e-3), "muon": (1e-3, 2e-3, 4e-3)}
VALIDATIONS = 10
Curve = Iterator[tuple[float, float]]  # seconds of training, and the validation loss then


def time_to_loss(bench: Bench) -> Result:
    """The goal is the lowest loss that the peer reaches, at the best of three rates. Ours tries three as well.

    A rate is constant after its warm-up, so that a run is fair wherever it stops. Compiling and validating
    are not timed.
    """
    if bench.quick:
        raise NotMeasuredError("quick leaves out the race")
    steps, rows = bench.size.race_steps, bench.size.batch
    config, data = real_text(bench)
    batches = first_batches(data.train, rows, 2 * steps)
    held_out = make_batch(data.val, range(min(max(rows, 16), len(data.val))))
    settings = step_settings(bench, rows, optimizer="muon")

    def ours() -> Engine:
        return engine_for(random_model(bench, config), settings)

    def peer() -> PlainLoop:
        return PlainLoop(bench, llama_twin(random_model(bench, config)), settings, compiled=True)

    def curve(start: Callable[[], Engine | PlainLoop], rate: float, most: int) -> Curve:
        trainer, seconds = start(), 0.0
        trainer.update(batches[0], 0.0)  # moves no weight, and compiles whatever is still to compile
        for step in range(most + 1):
            if step:
                warm = min(10 * step / steps, 1)
                seconds += seconds_of(bench, partial(trainer.update, batches[step - 1], warm * rate))
            if step % (steps // VALIDATIONS) == 0:
                yield seconds, trainer.evaluate(held_out) / held_out.target_count

    expected, found = (start().update(batches[0], 0.0)[:2] for start in (peer, ours))
    difference = agree(found, expected, bench.tolerance)
    goal, peer_seconds, peer_rate = min(
        (loss, seconds, rate)
        for rate in RATES["adamw"]
        for seconds, loss in curve(peer, rate, steps)
        if math.isfinite(loss)
    )
    best, our_rate = math.inf, None
    # A short race favours a high rate, whose time then ends the rest early.
    for rate in reversed(RATES[settings.optimizer]):
        if (seconds := crossing(curve(ours, rate, 2 * steps), goal, give_up=best)) < best:
            best, our_rate = seconds, rate

    mine = Timing(f"ours, {settings.optimizer} at {our_rate}", best, [best])
    if our_rate is None:
        mine = Timing(f"ours, {settings.optimizer}", reason=f"it did not get there in {2 * steps} steps")
    name = f"transformers + torch.compile, adamw at {peer_rate}"
    theirs = Timing(name, peer_seconds, [peer_seconds], difference=difference)
    figure = speed_up(mine, [theirs], 2, applies=bench.full_size)
    if our_rate is None and bench.full_size:
        figure.verdict = "missed"
    tokens = batches[0].count_tokens()
    work = f"to a validation loss of {goal:.3f}, the peer's best in {steps} steps of {tokens:,} tokens"
    return Result(work, [mine, theirs], [figure])


def crossing(curve: Curve, goal: float, *, give_up: float = math.inf) -> float:
    """When the loss first reaches the goal, on a straight line between two validations. Infinite if never."""
    then, higher = next(curve)
    for seconds, loss in curve:
        if loss <= goal < higher:
            return then + (seconds - then) * (higher - goal) / (higher - loss)
        if seconds >= give_up:
            break
        then, higher = seconds, loss
    return math.inf
