"""Time this package and its peers in the same run. `python -m forge_lab.benchmarks` is the command."""

from forge_lab.benchmarks.suite import run_benchmarks, to_text
from forge_lab.settings import BenchmarkSettings

__all__ = ["BenchmarkSettings", "run_benchmarks", "to_text"]
