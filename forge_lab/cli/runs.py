"""The command that lists runs. It loads no torch."""

import json
from argparse import Namespace

from forge_lab.run_list import list_runs, runs_table
from forge_lab.settings import NotebookSettings


def runs(arguments: Namespace) -> None:
    """List the runs under a folder, with the settings in which they differ."""
    folder = arguments.folder or NotebookSettings().work_dir
    entries = list_runs(folder)
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    if not entries:
        print(f"{folder.resolve()} holds no run.")
        return
    header, rows = runs_table(entries, folder)
    # A name may hold a newline or a terminal's escape code.
    lines = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
