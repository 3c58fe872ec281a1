"""The cases that run whole jobs on the CPU: training, tuning, scoring and preparing data."""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import forge_lab as fl
from forge_lab.benchmarks.harness import (
    Bench,
    Contender,
    Figure,
    NotMeasuredError,
    Result,
    compare,
    peak_bytes,
)
from forge_lab.benchmarks.models import (
    Shiftable,
    describe,
    llama_twin,
    random_model,
    real_text,
    step_settings,
    stored_model,
)
from forge_lab.data import Shards
from forge_lab.data.examples import IGNORE, Example, TrainingData
from forge_lab.data.fim import fim_windows
from forge_lab.errors import ForgeError
from forge_lab.models.files import ModelFiles
from forge_lab.presets import BASES
from forge_lab.recipes import tune as tuning
from forge_lab.runs import Run
from forge_lab.settings import FimSettings, TrainSettings, TuneSettings
from forge_lab.training import fit

LEAD_IN = 1 / 3  # of the watched time. The dashboard draws more often at first, so that the first rows show


def cpu_trainer(bench: Bench) -> Result:
    """Time a whole `fit` against transformers' Trainer."""
    from transformers import Trainer, TrainingArguments

    bench = bench.on_cpu()
    steps, rows = bench.size.trainer_steps // (2 if bench.quick and not bench.smoke else 1), bench.size.batch
    config, data = real_text(bench)
    new_model, context = partial(random_model, bench, config), config.max_position_embeddings

    def peer(arguments: dict[str, Any], **parts: Any) -> Any:
        return Trainer(llama_twin(new_model()), TrainingArguments(**arguments), **parts)

    work = f"{steps} steps of {describe(new_model())} on {rows} × {context} tokens, on the CPU"
    settings = step_settings(bench, rows, max_steps=steps)
    return _against_trainer(bench, work, new_model, {"transformers' Trainer": peer}, data, settings)


def tune(bench: Bench) -> Result:
    """Time LoRA tuning on the migration pairs against TRL's SFTTrainer, which pads each batch to its longest row.

    Both compute in fp32. TRL's gradient checkpointing is turned off, which makes it faster.
    """
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    bench = bench.on_cpu()
    with stored_model(bench) as folder:
        base = str(folder)
        with contextlib.suppress(ForgeError):  # the default base, if it has been downloaded
            if not bench.smoke and ModelFiles.open(BASES["cpu"]).fetch_weights():
                base = BASES["cpu"]
        given = step_settings(bench, 2, 2 if bench.smoke else 8, max_steps=2).given()
        settings = tuning.resolve(TuneSettings(**given, model=base, run_dir=folder / "run", max_lr=3e-4))
        data = tuning.load_data(settings)
        new_model = partial(tuning.build_model, settings, data)
        adapter = new_model().network.peft_config["default"]

        def peer(arguments: dict[str, Any], **parts: Any) -> Any:
            network = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
            torch.manual_seed(settings.seed)  # the same adapter as ours
            config = SFTConfig(
                **arguments, gradient_checkpointing=False, dataset_kwargs={"skip_prepare_dataset": True}
            )
            return SFTTrainer(get_peft_model(network, adapter), config, **parts)

        name = "random weights" if base == str(folder) else base
        work = f"2 steps of {settings.examples_per_step} pairs at rank {settings.lora_rank} on {name}, on the CPU"
        shifted = replace(data, train=Shiftable(data.train))
        return _against_trainer(bench, work, new_model, {"TRL's SFTTrainer": peer}, shifted, settings)


def _against_trainer(
    bench: Bench,
    work: str,
    our_model: Callable[[], nn.Module],
    peers: dict[str, Callable[..., Any]],
    data: TrainingData,
    settings: TrainSettings,
) -> Result:
    """Time whole runs of the same steps: building the model, validating at both ends, logging and saving.

    They are compared by their last loss and gradient norm. A peer is a function that returns a Trainer.
    """
    from datasets import Dataset

    steps, size = settings.max_steps or 0, settings.examples_per_step
    settings = settings.replace(log_every=1, val_examples=settings.batch_size, weight_decay=0)

    def ours(folder: str) -> dict[str, Any]:
        return fit(our_model(), data, settings.replace(run_dir=folder)).run.rows("loss")[-1]

    def table(examples: Iterable[Example]) -> Any:
        return Dataset.from_list(
            [{"input_ids": e.input_ids, "labels": np.roll(e.targets, 1)} for e in examples]
        )

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
        ids, labels = ([torch.tensor(row[name]) for row in rows] for name in ("input_ids", "labels"))
        return {
            "input_ids": pad_sequence(ids, True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True),
            "labels": pad_sequence(labels, True, IGNORE),
        }

    # The Trainer's own sampler would not sort a step's examples by length.
    order = (random.Random(n).sample(range(n * size, (n + 1) * size), size) for n in range(steps))
    train = table(data.train[index] for index in itertools.chain(*order))
    val = table(Shiftable(data.val)[index] for index in range(settings.val_examples))

    def theirs(peer: Callable[..., Any], folder: str) -> dict[str, Any]:
        arguments = {
            "output_dir": folder,
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
            "save_only_model": True,  # its random state would start the GPU, if there is one
            "max_steps": steps,
            "per_device_train_batch_size": settings.batch_size,
            "per_device_eval_batch_size": settings.batch_size,
            "gradient_accumulation_steps": settings.grad_accum,
            "eval_on_start": True,
            "eval_strategy": "steps",
            "eval_steps": steps,
            "logging_steps": 1,
            "learning_rate": settings.max_lr,
            "lr_scheduler_type": "constant",
            "adam_beta2": 0.95,
            "remove_unused_columns": False,
        }
        trainer = peer(
            arguments, data_collator=collate, train_dataset=train.to_iterable_dataset(), eval_dataset=val
        )
        trainer.train()
        return [row for row in trainer.state.log_history if "loss" in row][-1]

    def contender(job: Callable[[str], dict[str, Any]]) -> Contender:
        def run() -> list[float]:
            with TemporaryDirectory() as folder:
                last = job(folder)
            return [last["loss"], last["grad_norm"]]

        return Contender(run, peak_bytes=partial(peak_bytes, bench.device, run))

    jobs = {"ours": ours} | {name: partial(theirs, peer) for name, peer in peers.items()}
    return compare(bench, work, {name: partial(contender, job) for name, job in jobs.items()})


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
        fit(random_model(bench, config), data, settings, before_step=before_step)

    def share(label: str, first: int) -> Figure:
        elapsed, used = np.subtract(marks[-1], marks[first]).tolist()
        return Figure(f"share of the time, {label}", 100 * used / elapsed, "%")

    figures = [share("after the first third", int(LEAD_IN * len(marks))), share("from the start", 0)]
    return Result(f"watching {marks[-1][0] - marks[0][0]:.0f} s of training on the CPU", [], figures)


def convert(bench: Bench) -> Result:
    """Time `convert` on JSON Lines against `datasets.map` and the bare tokenizer. They must count the same tokens."""
    import datasets
    from transformers import AutoTokenizer

    with TemporaryDirectory() as scratch:
        source = _write_corpus(Path(scratch, "text.jsonl"), bench.size.text_megabytes)
        vocabulary = _default_shards(bench).path
        peer = AutoTokenizer.from_pretrained(vocabulary, split_special_tokens=True)
        texts = [json.loads(line)["text"] for line in source.read_text().splitlines()]
        encode = partial(peer, add_special_tokens=False, return_attention_mask=False)

        def ours(folder: str) -> int:
            shards = fl.convert(source, out=folder, tokenizer=vocabulary)
            return shards.count_tokens() - shards.count_documents()

        def mapped(processes: int | None, folder: str) -> int:
            data = datasets.load_dataset("json", data_files=str(source), split="train", cache_dir=folder)
            data = data.map(
                encode, input_columns="text", remove_columns="text", batched=True, num_proc=processes
            )
            return sum(len(chunk.flatten()) for chunk in data.data["input_ids"].chunks)

        def bare(_: str) -> int:
            """Tokenise text that is already in memory, and keep nothing."""
            batch = partial(peer.backend_tokenizer.encode_batch_fast, add_special_tokens=False)
            return sum(
                len(ids) for start in range(0, len(texts), 500) for ids in batch(texts[start : start + 500])
            )

        def contender(count_tokens: Callable[[str], int]) -> Contender:
            def run() -> list[int]:
                with TemporaryDirectory(dir=scratch) as folder:
                    return [count_tokens(folder)]

            return Contender(run)

        jobs: dict[str, Callable[[str], int]] = {
            "ours": ours,
            "datasets.map, a process a core": partial(mapped, os.cpu_count()),
            "datasets.map, the tokenizer's threads": partial(mapped, None),
            "the tokenizer alone": bare,
        }
        work = f"{source.stat().st_size / 1e6:.3g} MB of Python, or {bare(''):,} tokens"
        return compare(
            bench, work, {name: partial(contender, job) for name, job in jobs.items()}, tolerance=1e-9
        )


def convert_memory(bench: Bench) -> Result:
    """Measure the peak memory of `convert` and its workers, on an input and on one ten times as large."""
    figures, vocabulary = [], _default_shards(bench).path
    for megabytes in (2 * bench.size.text_megabytes, 20 * bench.size.text_megabytes):
        with TemporaryDirectory() as folder:
            source, peak = _write_corpus(Path(folder, "text.jsonl"), megabytes), 0
            arguments = ["convert", str(source), "--out", f"{folder}/out", "--tokenizer", str(vocabulary)]
            process = psutil.Popen([sys.executable, "-m", "forge_lab", *arguments])
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):  # pages that processes share count once
                    peak = max(
                        peak, sum(each.memory_full_info().pss for each in (process, *process.children()))
                    )
                time.sleep(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, "forge-lab convert")
        figures.append(Figure(f"peak memory for {megabytes:g} MB", peak / 1e6, " MB"))
    return Result("converting Python files, which repeat if too few are installed", [], figures)


def fim(bench: Bench) -> Result:
    """Time making fill-in-the-middle examples, against decoding and encoding each window again as NeMo does."""
    context, count = (64, 8) if bench.smoke else (1024, 2000)

    def contender(fast: bool) -> Contender:
        windows = fim_windows(_default_shards(bench), context, 0, FimSettings(fim_rate=0.5))
        windows.transform.cutter.fast = fast
        indices = itertools.count()  # each run makes new examples, so that no cache helps

        def run() -> list[Tensor]:
            return [torch.from_numpy(np.stack([windows[next(indices)].input_ids for _ in range(count)]))]

        return Contender(run, units=count)

    builders = {"ours": partial(contender, True), "encoding again": partial(contender, False)}
    return compare(
        bench, f"an example of {context} tokens at rate 0.5, on one core", builders, tolerance=1e-9
    )


def _default_shards(bench: Bench) -> Shards:
    """Return the standard library as `convert` tokenises it by default, with a BPE of 32,000 ids."""
    return (
        bench.shards if bench.smoke else fl.convert("stdlib", out=bench.workspace.path / "benchmarks/stdlib")
    )


def _write_corpus(path: Path, megabytes: float) -> Path:
    """Write the installed packages' Python files as JSON Lines. A text repeats only if they run out."""
    files = sorted(Path(torch.__file__).parents[1].rglob("*.py"))
    random.Random(0).shuffle(files)
    seen: set[str] = set()
    texts = (file.read_text("utf-8", "replace") for file in files)
    with path.open("w") as out:
        for text in itertools.cycle(text for text in texts if text.strip() and text not in seen):
            if out.tell() >= megabytes * 1e6:
                break
            seen.add(text)
            print(json.dumps({"text": text}), file=out)
    return path
