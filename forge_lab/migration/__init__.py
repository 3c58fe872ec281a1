"""CUDA to ROCm: rewrite rules, wavefront checks, the compiler, and training pairs."""

from forge_lab.migration.baseline import hipify
from forge_lab.migration.project import migrate, migrate_text
from forge_lab.migration.report import Build, Diagnostic, FileReport, Finding, Patch, Report, Run
from forge_lab.migration.rules import review, rewrite

__all__ = [
    "Build",
    "Diagnostic",
    "FileReport",
    "Finding",
    "Patch",
    "Report",
    "Run",
    "hipify",
    "migrate",
    "migrate_text",
    "review",
    "rewrite",
]
