"""Port CUDA projects to ROCm.

Start reading at `project.migrate`. It reads the input (`tree`), applies the `rules` to make a `draft`, compiles
that with hipcc (`toolchain`), optionally asks a model to `repair` it, builds and runs it (`running`), and returns a
`report`. `pairs` holds the training data for the model.
"""

from forge_lab.migration import pairs
from forge_lab.migration.project import migrate, migrate_text
from forge_lab.migration.report import Build, Diagnostic, FileReport, Finding, Patch, Report, Run
from forge_lab.migration.rules import review, rewrite
from forge_lab.migration.toolchain import hipify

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
    "pairs",
    "review",
    "rewrite",
]
