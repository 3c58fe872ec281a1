"""`forge-lab doctor --full`: every job and then the benchmark, in ten minutes, with one report."""

from forge_lab.checkup.report import has_failures, run_checkup

__all__ = ["has_failures", "run_checkup"]
