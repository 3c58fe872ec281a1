"""Code that only a notebook needs: its charts, its small tasks, and the runs that it compares.

| Notebook | Module |
|---|---|
| 01 | `machine` |
| 02 | `conversion` |
| 03, and the holes of 04 | `infilling` |
| 05 | `ternary` |
| 06 | `porting` |
| 07 | `diffusion`, on the tasks of `puzzles` |
| 09 | `chat` |
| 10 | `sums` |

These names change with the notebooks. To build on one, copy it.
"""
