"""Whole DPO and GRPO runs of `tune` against TRL's trainers, from loading the model to saving its adapter.

Both have the same model, LoRA adapter, rows, step size, lengths and precision, and validate nothing. TRL runs with its
defaults, and again without gradient checkpointing and with its fastest micro-batch.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import forge_lab as fl
from forge_lab.benchmarks.harness import WIDE, Bench, Contender, Figure, Result, compare, peak_bytes, ratios
from forge_lab.benchmarks.models import stored_model
from forge_lab.data import Corpus
from forge_lab.errors import ForgeError
from forge_lab.models.files import ModelFiles
from forge_lab.presets import BASES
from forge_lab.settings import TuneSettings

RATE, GROUP = 1e-4, 8
Job = Callable[[str], dict[str, Any]]  # trains in a folder, and returns the last row of the log


def dpo(bench: Bench) -> Result:
    """Time DPO on Python functions, each preferred to another."""
    with _base(bench) as (base, name):
        steps, size = (2, 2) if bench.smoke else (100, 16) if bench.on_gpu else (2, 8)
        rows = [
            {"prompt": prompt, "chosen": chosen, "rejected": "\n" + rejected.upper()}
            for (prompt, chosen), (_, rejected) in islice(pairwise(_functions()), steps * size)
        ]
        jobs = contenders(bench, base, rows, steps, size)
        work = f"{steps} steps of {size} pairs, on {name}"
        # The rows come in another order, so the losses agree only roughly.
        return _compare(bench, work, jobs, lambda row: [1 + row["loss"]], 0.15)


def grpo(bench: Bench) -> Result:
    """Time GRPO on Python docstrings. The samples differ, so the answers' lengths are compared."""
    with _base(bench) as (base, name):
        steps, size, length = (2, 2, 8) if bench.smoke else (5, 4, 256) if bench.on_gpu else (2, 2, 48)
        rows = [{"prompt": prompt} for prompt, _ in islice(_functions(), steps * size)]
        jobs = contenders(bench, base, rows, steps, size, length)
        work = f"{steps} steps of {size} × {GROUP} answers of up to {length} tokens, on {name}"
        return _compare(
            bench, work, jobs, lambda row: [row.get("length") or row["completions/mean_length"]], 0.25
        )


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Return rewards that are never all equal, so that `tune` can leave no answer out of its step."""
    return [len(set(ids)) + sum(ids) % 97 / 97 for ids in completion_ids]


def contenders(
    bench: Bench, base: str, rows: list[dict[str, Any]], steps: int, size: int, length: int = 0
) -> dict[str, Job]:
    """Return the runs to compare: of GRPO with answers of `length` tokens, or without it of DPO."""

    def ours(folder: str) -> dict[str, Any]:
        (dataset := Path(folder, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        flags: dict[str, Any] = {"reward": variety, "gen_length": length} if length else {}
        flags |= {"max_lr": RATE, "min_lr": RATE, "warmup_steps": 0, "device": bench.device.type}
        result = fl.tune(
            run_dir=f"{folder}/run",
            model=base,
            dataset=str(dataset),
            max_steps=steps,
            grad_accum=size // TuneSettings().batch_size,
            val_fraction=0,
            **flags,
        )
        assert result
        return result.run.rows("loss")[-1]

    def theirs(folder: str, batch: int, **options: Any) -> dict[str, Any]:
        import trl
        from datasets import Dataset
        from peft import LoraConfig

        count = size * GROUP if length else size
        options |= {"max_completion_length": length} if length else {}
        config = (trl.GRPOConfig if length else trl.DPOConfig)(
            folder,
            use_cpu=not bench.on_gpu,
            bf16=bench.dtype == torch.bfloat16,
            model_init_kwargs={"dtype": bench.dtype},
            report_to="none",
            save_only_model=not bench.on_gpu,  # its random state would start the GPU, if there is one
            max_steps=steps,
            per_device_train_batch_size=min(batch, count),
            gradient_accumulation_steps=max(count // batch, 1),
            logging_steps=1,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            **options,
        )
        trainer = (partial(trl.GRPOTrainer, reward_funcs=variety) if length else trl.DPOTrainer)(
            model=base,
            args=config,
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        )
        trainer.train()
        return [row for row in trainer.state.log_history if "loss" in row][-1]

    fastest = partial(theirs, batch=32 if bench.on_gpu else 8 if length else 1, gradient_checkpointing=False)
    return {"ours": ours, "TRL's defaults": partial(theirs, batch=8), "TRL at its fastest": fastest}


def _compare(
    bench: Bench, work: str, jobs: dict[str, Job], check: Callable[[Any], list[float]], tolerance: float
) -> Result:
    def contender(job: Job) -> Contender:
        def run() -> dict[str, Any]:
            with TemporaryDirectory() as folder:
                return job(folder)

        return Contender(run, check, partial(peak_bytes, bench.device, run))

    result = compare(bench, work, {name: partial(contender, job) for name, job in jobs.items()}, tolerance)
    ours, *peers = result.ways
    figures: list[Figure] = [figure for peer in peers for figure in ratios([ours, peer])]
    return Result(work, result.ways, figures)


def _functions() -> Iterator[tuple[str, str]]:
    """Yield the description and the code of the standard library's shorter functions."""
    conversations: Any = Corpus(["stdlib_functions"])
    for question, answer in conversations:
        if len(question.content) < 400 and len(answer.content) < 400:
            yield question.content, "\n" + answer.content


@contextmanager
def _base(bench: Bench) -> Iterator[tuple[str, str]]:
    """Yield the model to tune, and its name. On a CPU it is SmolLM2, if that has been downloaded."""
    published = False
    with suppress(ForgeError):
        published = not (bench.smoke or bench.on_gpu) and bool(ModelFiles.open(BASES["cpu"]).fetch_weights())
    if published:
        yield BASES["cpu"], BASES["cpu"]
        return
    with stored_model(bench, WIDE if bench.on_gpu and not bench.smoke else None) as folder:
        yield str(folder), "random weights"
