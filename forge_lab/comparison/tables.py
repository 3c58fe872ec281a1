"""The list of runs or of groups: sorted, as text, as a DataFrame, and saved as CSV, Markdown or LaTeX."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge_lab.comparison.groups import (
    MAIN_MEASURES,
    VAL_LOSS,
    count_states,
    describe,
    group_runs,
    measures_of,
    ranked_by,
    sign_of,
    sort_key,
)
from forge_lab.errors import ForgeError, suggestion
from forge_lab.paths import user_path
from forge_lab.run_list import csv_cell, format_setting, list_runs, main_measures, runs_table, traits_of
from forge_lab.storage import atomic_write

if TYPE_CHECKING:
    from pandas import DataFrame

Cells = tuple[list[str], list[list[str]]]  # a header and rows
_RUN_COLUMNS = ("name", "path", "state", "step", "tok_per_sec")
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {char: "{" + char + "}" for char in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}


@dataclass(frozen=True)
class Listing:
    """The runs under a folder, or their groups.

    Attributes:
        entries: One for each run.
        rows: JSON values for each run or each group, in order.
        measure: That in which the groups are compared. None for a list of runs.
    """

    folder: Path
    entries: list[dict[str, Any]]
    rows: list[dict[str, Any]]
    measure: str | None

    @classmethod
    def of(
        cls,
        folder: str | Path,
        *,
        group: bool = False,
        sort: str | None = None,
        out: str | Path | None = None,
    ) -> Listing:
        """Read the runs. The arguments are those of `forge_lab.list_runs`."""
        path = output_path(out, (".csv", ".md", ".tex")) if out is not None else None
        entries = list_runs(folder)
        measures = dict.fromkeys(
            [*MAIN_MEASURES, *(name for entry in entries for name in measures_of(entry))]
        )
        traits = [
            traits_of(entry) | {name: entry[name] for name in _RUN_COLUMNS if not group} for entry in entries
        ]
        if sort is not None and entries:
            sort = _full_name(sort, measures, {name for each in traits for name in each})
        measure = sort if sort in measures else VAL_LOSS
        if group:
            groups = group_runs(entries)
            rows, traits = describe(groups, measure), [each.traits for each in groups]
            ranking = [ranked_by(each.entries[0], measure) for each in groups]
            values = [row.get(f"{own}_mean") for row, own in zip(rows, ranking, strict=True)]
        else:
            rows, ranking = entries, [ranked_by(entry, measure) for entry in entries]
            values = [measures_of(entry).get(own) for entry, own in zip(entries, ranking, strict=True)]

        def place(index: int) -> Any:
            if sort != measure:
                return sort_key(traits[index].get(sort)) if sort else 0
            return values[index] is None, sign_of(ranking[index]) * (values[index] or 0)

        # Rows stay with those of their validation examples, so that the order ranks nothing across them.
        sets = [each.get("validation") if group or sort == measure else None for each in traits]
        firsts = {digest: index for index, digest in reversed(list(enumerate(sets))) if digest}
        order = sorted(range(len(rows)), key=lambda index: (firsts.get(sets[index], len(rows)), place(index)))
        listing = cls(
            user_path(folder).resolve(), entries, [rows[i] for i in order], measure if group else None
        )
        if path:
            listing.save(path)
        return listing

    def frame(self) -> DataFrame:
        """Return the rows, with a column for each setting that differs."""
        import pandas as pd

        if self.measure:
            rest = [{name: value for name, value in row.items() if name != "differs"} for row in self.rows]
        else:
            rest = [{name: row[name] for name in _RUN_COLUMNS} | measures_of(row) for row in self.rows]
        return pd.concat([pd.DataFrame([row["differs"] for row in self.rows]), pd.DataFrame(rest)], axis=1)

    def table(self) -> Cells:
        """Return a header and rows of text."""
        if not self.measure:
            return runs_table(self.rows, self.folder)
        names = list(dict.fromkeys(name for row in self.rows for name in row["differs"]))
        measures = [name[:-5] for name in (self.rows[0] if self.rows else ()) if name.endswith("_mean")]
        firsts = main_measures(self.entries) if self.measure in MAIN_MEASURES else [self.measure]
        others = [name for name in measures if name not in firsts]
        several = self._validation_sets() > 1

        def cells(row: dict[str, Any]) -> list[str]:
            differs, interval = row["differs"], row["interval"]
            gap = (
                f"{row['difference']:+.4f}"
                if row["difference"] is not None and not row["verdict"].startswith("best")
                else "-"
            )
            return [
                *[str(row["validation"] or "-")] * several,
                *(format_setting(differs[name], self.folder) if name in differs else "-" for name in names),
                str(len(row["runs"]))
                if row["states"].keys() == {"finished"}
                else count_states(row["states"]),
                *(_mean(row, name) for name in firsts),
                gap + (f" [{interval[0]:+.4f}, {interval[1]:+.4f}]" if interval else ""),
                row["verdict"],
                *(_mean(row, name) for name in others),
            ]

        titles = {name: f"best {name.replace('_', ' ')}" for name in MAIN_MEASURES}
        header = [
            *["validation set"] * several,
            *names,
            "runs",
            *(titles.get(name, name) for name in firsts),
            "from the best [95%]",
            "verdict",
            *(titles.get(name, name) for name in others),
        ]
        return header, [cells(row) for row in self.rows]

    def notes(self) -> list[str]:
        """Return what a reader of the groups' table must also know: why a run failed, and what is not compared."""
        if not self.measure:
            return []
        notes = [
            f"{Path(entry['path']).relative_to(self.folder)}: {reason.splitlines()[0]}"
            for entry in self.entries
            if (reason := (entry["error"] or "").removeprefix("ForgeError: "))
        ]
        apart = "These runs were validated on different examples or measures. Each validation set is ranked on its own."
        return notes + [apart] * (self._validation_sets() > 1)

    def save(self, path: Path) -> None:
        """Write the table in the format that the file's suffix names."""
        if (suffix := path.suffix.lower()) == ".csv":
            text = self._csv()
        else:
            text = (_markdown if suffix == ".md" else _latex)(*self.table())
        with atomic_write(path) as file:
            file.write(text.encode(errors="backslashreplace"))

    def _csv(self) -> str:
        """Return CSV with unrounded numbers, one to a column."""
        frame = self.frame()
        if self.measure and self.rows:
            low, high = zip(*(row["interval"] or (None, None) for row in self.rows), strict=True)
            frame = frame.drop(columns="interval").assign(interval_low=low, interval_high=high)
            frame["runs"] = frame["runs"].map(len)
            frame["states"] = frame["states"].map(count_states)
        return frame.map(csv_cell).rename(columns=csv_cell).to_csv(index=False)

    def _validation_sets(self) -> int:
        return len({row["validation"] for row in self.rows} - {None})


def output_path(out: str | Path, suffixes: tuple[str, ...]) -> Path:
    """Return the path of a table or a figure to write, and create its folder. Its suffix names the format."""
    if (path := user_path(out)).suffix.lower() not in suffixes or path.is_dir():
        raise ForgeError(f"{path} names no format. Give a file that ends in {', '.join(suffixes)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _full_name(sort: str, measures: Collection[str], settings: Collection[str]) -> str:
    """Return the measure or setting that `sort` names. A score may be named by its start, such as its task."""
    name = sort.removesuffix("_mean").replace("best_val_", "val_")
    if name in measures or name in settings:
        return name
    if found := next((each for each in measures if each.startswith((f"{name}/", f"{name} ("))), None):
        return found
    raise ForgeError(f"The runs cannot be sorted by {sort}. {suggestion(sort, [*measures, *settings])}")


def _mean(row: dict[str, Any], name: str) -> str:
    """Format a measure as mean ± deviation. A score that only some of the runs have says how many."""
    mean, deviation, count = (row.get(f"{name}_{part}") for part in ("mean", "std", "count"))
    if mean is None:
        return "-"
    text = f"{mean:.4f}" + ("" if deviation is None else f" ± {deviation:.4f}")
    return (
        text
        if count == sum(row.get(f"{main}_count", 0) for main in MAIN_MEASURES)
        else f"{text} (of {count})"
    )


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = (re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def _latex(header: list[str], rows: list[list[str]]) -> str:
    """Return a `tabular` that needs no package. pandas would leave <, > and | to be typeset as other signs."""

    def line(cells: list[str]) -> str:
        escaped = (" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in cells)
        return re.sub("-(?=-)", "-{}", " & ".join(escaped)) + " \\\\\n"

    body = "\\hline\n".join(["", line(header), "".join(map(line, rows)), ""])
    return f"\\begin{{tabular}}{{{'l' * len(header)}}}\n{body}\\end{{tabular}}\n"
