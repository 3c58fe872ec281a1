"""Text to shards, beside `datasets.map` and beside the bare tokenizer; and peak memory as the input grows.

python benchmarks/conversion.py [--megabytes 50] [--repeats 3] [--memory 100 1000]
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import psutil
from transformers import AutoTokenizer

from forge_lab.data.conversion.encoding import batches
from forge_lab.data.text.corpus import Corpus
from forge_lab.recipes.convert import convert
from forge_lab.settings import ConvertSettings


def write_corpus(path: Path, megabytes: int) -> Path:
    """Write the installed packages' Python files as JSON Lines. A file repeats only if they run out."""
    folder = Path(sysconfig.get_path("purelib"))
    texts = list(dict.fromkeys(file.read_text("utf-8", "replace") for file in sorted(folder.rglob("*.py"))))
    random.Random(0).shuffle(texts)
    with path.open("w") as file:
        for number, text in enumerate(itertools.cycle(texts)):
            if file.tell() >= megabytes * 1e6:
                break
            if number == len(texts):
                print(f"The text repeats after {file.tell() / 1e6:.0f} MB.")
            if text.strip():
                file.write(json.dumps({"text": text}) + "\n")
    return path


def speed(scratch: Path, tokenizer_dir: Path, megabytes: int, repeats: int) -> None:
    source = write_corpus(scratch / "text.jsonl", megabytes)
    settings = ConvertSettings(tokenizer=tokenizer_dir)
    backend = convert(["stdlib"], tokenizer_dir).tokenizer.backend
    peer = AutoTokenizer.from_pretrained(tokenizer_dir, split_special_tokens=True)
    loaded = list(batches(Corpus([source]), 8_000_000))

    def ours(folder: str) -> int:
        shards = convert([source], folder, settings)
        return shards.count_tokens() - shards.count_documents()

    def bare(_folder: str) -> int:
        """Tokenise text that is already in memory, and keep nothing."""
        encode = backend.encode_batch_fast
        return sum(len(ids) for batch in loaded for ids in encode(batch, add_special_tokens=False))

    def mapped(folder: str, processes: int | None) -> int:
        data = datasets.load_dataset("json", data_files=str(source), split="train", cache_dir=folder)
        data = data.map(
            lambda rows: peer(rows["text"], add_special_tokens=False, return_attention_mask=False),
            batched=True,
            remove_columns="text",
            num_proc=processes,
        )
        return sum(len(chunk.flatten()) for chunk in data.data["input_ids"].chunks)

    variants: dict[str, Callable[[str], int]] = {
        "forge_lab": ours,
        "tokenizer alone": bare,
        "datasets.map, threads": lambda folder: mapped(folder, None),
        "datasets.map, processes": lambda folder: mapped(folder, os.cpu_count()),
    }
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    counts = set()
    for _, (name, variant) in itertools.product(range(repeats), variants.items()):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            began = time.perf_counter()
            counts.add(variant(folder))
            seconds[name].append(time.perf_counter() - began)
    if len(counts) != 1:
        sys.exit(f"The variants disagree on the count of tokens: {counts}")
    tokens, medians = counts.pop(), {name: statistics.median(times) for name, times in seconds.items()}
    print(f"{megabytes} MB, {tokens:,} tokens, {os.cpu_count()} cores, median of {repeats}")
    for name, median in medians.items():
        print(
            f"{name:<26}{tokens / median / 1e6:6.2f}M tokens/s   ours is {median / medians['forge_lab']:.2f}×"
        )


def memory(scratch: Path, tokenizer_dir: Path, megabytes: int) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        source = write_corpus(Path(folder, "text.jsonl"), megabytes)
        arguments = ["convert", source, "--out", Path(folder, "out"), "--tokenizer", tokenizer_dir]
        process, peak = (
            psutil.Popen([sys.executable, "-m", "forge_lab", *arguments], stdout=subprocess.DEVNULL),
            0,
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # pages that processes share count once
                peak = max(peak, sum(part.memory_full_info().pss for part in (process, *process.children())))
            time.sleep(0.2)
    if process.returncode:
        sys.exit("The conversion failed.")
    print(f"{megabytes:>6} MB of input: peak memory {peak / 1e6:.0f} MB, workers included")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50, help="of text for the timing; 0 skips it")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", type=int, nargs="*", default=[100, 1000], help="input sizes in megabytes")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer_dir = convert(["stdlib"], Path(scratch, "tokenizer")).path
        if arguments.megabytes:
            speed(Path(scratch), tokenizer_dir, arguments.megabytes, arguments.repeats)
        for megabytes in arguments.memory:
            memory(Path(scratch), tokenizer_dir, megabytes)


if __name__ == "__main__":
    main()
