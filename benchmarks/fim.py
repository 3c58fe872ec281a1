"""Fill-in-the-middle examples on one core, beside a baseline that decodes and encodes each chosen text again.

python benchmarks/fim.py [--context 1024] [--examples 2000]
"""

import argparse
import statistics
import sys
import tempfile
import time

import numpy as np

from forge_lab.data.windows import fim_windows
from forge_lab.recipes.convert import convert
from forge_lab.settings import FimSettings

GPU_TOKENS_PER_S = 600_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--examples", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    count = arguments.examples
    with tempfile.TemporaryDirectory() as folder:
        shards = convert(["stdlib"], folder)
        variants = {
            name: fim_windows(shards, arguments.context, 0, FimSettings(fim_rate=0.5))
            for name in ("ours", "baseline")
        }
        # As NeMo does, the baseline encodes only what lies inside the window. Whole files would cost it more.
        variants["baseline"].transform.cutter.fast = False
        seconds: dict[str, list[float]] = {name: [] for name in variants}
        for repeat in range(arguments.repeats):
            made = []
            for name, windows in variants.items():
                began = time.process_time()
                made.append([windows[repeat * count + index].input_ids for index in range(count)])
                seconds[name].append(time.process_time() - began)
            if not np.array_equal(*made):
                sys.exit("The two variants disagree.")
    rates = {name: count * arguments.context / statistics.median(times) for name, times in seconds.items()}
    print(f"rate 0.5, context {arguments.context}, median of {arguments.repeats} × {count} examples")
    for name, rate in rates.items():
        print(
            f"{name:<10}{rate / 1e6:6.2f}M tokens a CPU-second: {GPU_TOKENS_PER_S / rate:.2f} cores feed 600k tokens/s"
        )
    print(f"ours is {rates['ours'] / rates['baseline']:.2f}×, with identical examples")


if __name__ == "__main__":
    main()
