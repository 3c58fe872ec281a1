"""The cases that run `fit` itself on a CPU: beside transformers' Trainer, and under the dashboard."""

import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.data import IterableDataset

from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.models import describe, llama_twin, random_model
from forge_lab.benchmarks.results import Result, judge, speed_up
from forge_lab.benchmarks.steps import real_text, step_settings
from forge_lab.benchmarks.timing import Variant, compare
from forge_lab.data.examples import IGNORE
from forge_lab.runs import Run
from forge_lab.training import CrossEntropy, fit

LEAD_IN = 1 / 3  # of the watched time. The dashboard draws more often at first, so that the first rows show.


def cpu_trainer(bench: Bench) -> Result:
    """Time `fit` against transformers' Trainer, with loading and logging but without set-up and saving."""
    bench = bench.on_cpu()
    steps, rows = bench.size.trainer_steps // (2 if bench.quick and not bench.smoke else 1), bench.size.batch
    config, data = real_text(bench)
    settings = step_settings(bench, rows, max_steps=steps, log_every=1, val_examples=rows, weight_decay=0)
    model, context = random_model(bench, config), config.max_position_embeddings
    floor = bench.floor(flops=model.flops_per_token(context // 2) * rows * context)
    starts: list[float] = []

    def stamp(*_: Any, **__: Any) -> Any:
        starts.append(time.perf_counter())

    def variant(job: Callable[[Path], dict[str, Any]]) -> Variant:
        def run() -> list[float]:
            starts.clear()
            with TemporaryDirectory() as folder:
                last = job(Path(folder))
            return [last["loss"], last["grad_norm"]]

        return Variant(
            run, floor_seconds=floor, units=steps - 2, warm_runs=1, own_seconds=lambda: starts[-1] - starts[1]
        )

    def ours(folder: Path) -> dict[str, Any]:
        objective = CrossEntropy(random_model(bench, config))
        done = fit(objective, data, settings.replace(run_dir=folder), before_step=lambda _: stamp() or {})
        return done.run.rows("loss")[-1]

    class Rows(IterableDataset):  # which the Trainer does not shuffle
        def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
            for index in range(steps * rows):
                ids = torch.tensor(data.train[index].input_ids)
                # Nothing predicts the first id, but the Trainer of transformers 5.0 would count it.
                yield {"input_ids": ids, "labels": ids.index_fill(0, torch.tensor(0), IGNORE)}

    def theirs(folder: Path) -> dict[str, Any]:
        from transformers import Trainer, TrainerCallback, TrainingArguments

        arguments = TrainingArguments(
            output_dir=folder,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            max_steps=steps,
            per_device_train_batch_size=rows,
            logging_steps=1,
            learning_rate=settings.max_lr,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
        )
        callback = TrainerCallback()
        callback.on_step_begin = stamp
        network = llama_twin(random_model(bench, config))
        trainer = Trainer(network, arguments, train_dataset=Rows(), callbacks=[callback])
        trainer.train()
        return [row for row in trainer.state.log_history if "loss" in row][-1]

    mine, peer = variants = compare(
        bench, {"ours": lambda: variant(ours), "transformers' Trainer": lambda: variant(theirs)}
    )
    work = f"a step of {describe(model)} on {rows} × {context} tokens, on the CPU"
    return Result(work, variants, [speed_up(mine, [peer], 1.2, applies=not bench.smoke)])


def dashboard(bench: Bench) -> Result:
    """Measure the CPU time of the dashboard's thread, as a share of the time that training took.

    That is the most that it can take from the trainer. Comparing two runs could not resolve 1%.
    """
    from forge_lab.widgets.dashboard import Dashboard

    if not hasattr(time, "pthread_getcpuclockid"):
        raise NotMeasuredError("this system does not give a thread's CPU time")
    bench = bench.on_cpu()
    config, data = real_text(bench)
    watched = bench.size.watched_seconds / (4 if bench.quick and not bench.smoke else 1)
    marks: list[tuple[float, float]] = []  # the time, and the dashboard's CPU time by then
    others = set(threading.enumerate())
    with TemporaryDirectory() as folder, Dashboard(folder):
        clocks = [
            time.pthread_getcpuclockid(thread.ident or 0) for thread in set(threading.enumerate()) - others
        ]
        if not clocks:
            raise ValueError("the dashboard started no thread")

        def before_step(_: int) -> dict[str, float]:
            marks.append((time.perf_counter(), sum(map(time.clock_gettime, clocks))))
            if marks[-1][0] - marks[0][0] > watched and len(marks) > 3:
                Run(folder).request_stop()
            return {}

        settings = step_settings(bench, bench.size.batch, run_dir=folder, val_examples=bench.size.batch)
        fit(CrossEntropy(random_model(bench, config)), data, settings, before_step=before_step)

    def percent(first: int) -> float:
        return 100 * (marks[-1][1] - marks[first][1]) / (marks[-1][0] - marks[first][0])

    lead_in = int(LEAD_IN * len(marks))
    applies = not (bench.smoke or bench.quick)
    figures = [
        judge(
            "share of the time, after the first third",
            percent(lead_in),
            1,
            unit="%",
            better="lower",
            applies=applies,
        ),
        judge(
            "share of the time, from the start", percent(0), None, unit="%", better="lower", applies=applies
        ),
    ]
    return Result(f"watching {marks[-1][0] - marks[0][0]:.0f} s of training on the CPU", [], figures)
