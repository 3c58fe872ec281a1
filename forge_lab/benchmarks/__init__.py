"""Benchmarks that time this package and its peers in the same run."""

from forge_lab.benchmarks.suite import run_benchmarks
from forge_lab.benchmarks.text import to_text

__all__ = ["run_benchmarks", "to_text"]
