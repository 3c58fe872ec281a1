"""Notebook views of a migration: side-by-side diffs, the report, and a box for pasted code."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from html import escape
from itertools import groupby, zip_longest
from pathlib import PurePath

import ipywidgets
from IPython.display import HTML

from forge_lab.errors import ForgeError
from forge_lab.migration import FileReport, Patch, Report, migrate_text
from forge_lab.migration.diff import Matcher
from forge_lab.migration.rules import kind_of
from forge_lab.settings import MigrateSettings
from forge_lab.widgets.display import Table
from forge_lab.widgets.waiting import WaitingSign

# Translucent, for light and dark themes.
_REMOVED, _ADDED = "rgba(214,39,40,{})", "rgba(44,160,44,{})"
_CELL = (
    "padding:0 6px;text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere;border:0"
)
_CODE = (
    "max-height:26em;overflow:auto;font:12px/1.45 monospace;margin:4px 0;padding:6px;"
    "background:rgba(128,128,128,.15)"
)
_ROW = '<tr style="background:none">{}</tr>'
_NEAR = 3  # unchanged lines on each side of a change
_LONGEST = 14  # rows of one addition, such as the helpers at the top of a file
_TABLE = (
    '<table style="width:100%;table-layout:fixed;border-collapse:collapse;font:12px/1.45 monospace;margin:0">'
    + '<col style="width:3.5em"><col>' * 2
)
# Without a clipboard, which needs https or localhost, the text is still selected.
_COPY = (
    "const code = this.closest('details').querySelector('pre'); getSelection().selectAllChildren(code);"
    "navigator.clipboard?.writeText(code.textContent).then(() => this.textContent = 'Copied')"
)


def diff_view(before: str, after: str, names: tuple[str, str] = ("CUDA", "ROCm")) -> HTML:
    """Show two texts side by side under `names`, with changed words marked and long unchanged stretches folded."""
    old, new = before.splitlines(), after.splitlines()
    head = "".join(f'<th></th><th style="{_CELL}">{escape(name)}</th>' for name in names)
    return HTML(
        '<div class="tex2jax_ignore mathjax_ignore" style="margin-bottom:12px">'
        + _TABLE
        + _ROW.format(head)
        + "".join(map(_ROW.format, _rows(old, new)))
        + "</table></div>"
    )


def report_view(report: Report, diffs: int = 8, *, unfold: bool = False) -> HTML:
    """Show a migration: its problems by cause, each file's state, builds and runs, a model's patches, and the code.

    Args:
        report: The result of `migrate` or `migrate_text`.
        diffs: How many changed files to show, each in full and as a diff. Patches are shown for every file.
        unfold: Whether the full listings start unfolded.
    """
    rows = [
        [
            file.output,
            file.state,
            "\n".join(str(d).removeprefix(f"{file.output}: ") for d in file.diagnostics),
        ]
        for file in report.files
        if file.state != "unchanged" or file.diagnostics or len(report.files) <= diffs
    ]
    outcomes = [str(outcome) for outcome in (*report.builds, *report.runs)]
    parts = [_listing("Summary by cause", map(escape, causes))] if (causes := report.causes()) else []
    parts.append(Table(["file", "state", "diagnostics"], rows, [report.summary()], outcomes).html())
    parts += [_patch_view(patch) for file in report.files for patch in file.patches]
    for file in [file for file in report.files if file.changed][:diffs]:
        parts += [
            _whole_file(file, unfold),
            diff_view(file.before, file.after, (file.source, file.output)).data,
        ]
    # A source file may hold bytes of another encoding, which cannot go into a notebook.
    return HTML("".join(parts).encode(errors="replace").decode())


def paste_box(
    text: str = "",
    arch: str = "auto",
    propose: Callable[[str, str], str] | None = None,
    settings: MigrateSettings | None = None,
) -> ipywidgets.VBox:
    """Make a box for code, with a button that migrates it. The file's name chooses the rules; the default is CUDA's.

    Args:
        text: What the box holds at first.
        arch: The AMD architecture to compile for. `propose` and `settings` also go to `migrate_text`.
    """
    code = ipywidgets.Textarea(text, placeholder="Paste CUDA here", rows=12, layout={"width": "98%"})
    code.add_class("forge-code")
    name = ipywidgets.Text("pasted.cu", description="file name")
    button, view = ipywidgets.Button(description="Migrate", button_style="primary"), ipywidgets.HTML()

    def run(_button: object) -> None:
        if not code.value.strip():
            view.value = "The box is empty. Paste a CUDA file, a PyTorch script or a build file into it."
            return
        button.disabled, view.value = True, "Migrating…"
        chosen, note = name.value.strip() or "pasted.cu", ""
        if kind_of(chosen, code.value) is None:
            chosen = chosen.rstrip(".") + ".cu"
            note = f"The name tells no kind of file, so this was ported as CUDA: {chosen}."
        try:
            report = migrate_text(code.value, chosen, arch, propose, settings)
            view.value = escape(note) + report_view(report, unfold=True).data
        except (ForgeError, OSError) as error:
            view.value = escape(str(error))
        finally:
            button.disabled = False

    waiting = WaitingSign(button)
    style = ipywidgets.HTML("<style>.forge-code textarea {font-family: monospace}</style>")
    button.on_click(run)
    view.add_class("mathjax_ignore")
    return ipywidgets.VBox([code, ipywidgets.HBox([name, button, waiting, style]), view])


def _listing(title: str, lines: Iterable[str]) -> str:
    """Return a title above a scrolling block of `lines`, which are HTML."""
    block = f'<pre style="{_CODE}">\n' + "\n".join(lines) + "</pre>"
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>{block}</div>'


def _patch_view(patch: Patch) -> str:
    """Return a model's patch as a coloured unified diff, under the problem that it answers."""
    tints = {"+": _ADDED.format(0.2), "-": _REMOVED.format(0.2)}
    what = "A model's patch, applied. Review it" if patch.applied else "A model's suggestion, not applied"
    return _listing(
        f"{patch.file}: {what}. The problem: {patch.problem}",
        (
            f'<span style="background:{tints.get(line[:1], "none")}">{escape(line)}</span>'
            for line in patch.diff.splitlines()
        ),
    )


def _whole_file(file: FileReport, unfold: bool) -> str:
    """Return HTML for a whole ported file under a fold, with a copy button and a download link."""
    name = escape(PurePath(file.output).name)
    content = base64.b64encode(file.after.encode(errors="surrogateescape")).decode()
    return (
        f'<details class="tex2jax_ignore mathjax_ignore"{" open" * unfold} style="margin:8px 0">'
        f'<summary style="cursor:pointer">The whole of {escape(file.output)}</summary>'
        f'<button onclick="{escape(_COPY)}">Copy</button> &nbsp; '
        f'<a download="{name}" href="data:application/octet-stream;base64,{content}" '
        f'style="color:var(--jp-content-link-color)">Download {name}</a>'
        f'<pre style="{_CODE}">\n{escape(file.after)}</pre></details>'
    )


def _rows(old: list[str], new: list[str]) -> Iterator[str]:
    """Yield the cells of each row of the side-by-side diff. Long unchanged or added stretches become one fold."""
    for tag, start, end, to, until in Matcher(old, new).get_opcodes():
        pairs = _paired(old, new, range(start, end), range(to, until))
        shown = _NEAR if tag == "equal" else _LONGEST // 2
        folds = tag == "equal" or until - to > end - start + _LONGEST
        quiet = [index for index, (left, _) in enumerate(pairs) if tag == "equal" or left is None]
        hidden = set(quiet[shown:-shown] if folds and len(quiet) > 2 * shown + 1 else [])
        rows = []
        for left, right in pairs:
            was, now = "" if left is None else old[left], "" if right is None else new[right]
            rows.append(_side(left, was, now, tag, _REMOVED) + _side(right, now, was, tag, _ADDED))
        for is_hidden, indices in groupby(range(len(rows)), hidden.__contains__):
            group = [rows[index] for index in indices]
            yield from [_fold(group, "unchanged" if tag == "equal" else "more added")] if is_hidden else group


def _fold(rows: list[str], kind: str) -> str:
    """Return a table cell that opens to show `rows`. It uses no script, so it works in an untrusted notebook."""
    return (
        '<td colspan="4" style="padding:0;border:0"><details>'
        f'<summary style="text-align:center;opacity:.65;cursor:pointer">{len(rows)} {kind} lines</summary>'
        f"{_TABLE}{''.join(map(_ROW.format, rows))}</table></details></td>"
    )


def _paired(
    old: list[str], new: list[str], lefts: range, rights: range
) -> list[tuple[int | None, int | None]]:
    """Pair a change's old and new line numbers. Unequal sides are aligned at whichever end is more alike."""

    def likeness(end: int) -> float:
        return Matcher(old[lefts[end]], new[rights[end]]).ratio()

    if lefts and rights and len(lefts) != len(rights) and likeness(-1) > likeness(0):
        return list(zip_longest(reversed(lefts), reversed(rights)))[::-1]
    return list(zip_longest(lefts, rights))


def _side(index: int | None, line: str, other: str, tag: str, colour: str) -> str:
    """Return one side of a row: the line's number, and its text with the words that `other` lacks marked."""
    if index is None:
        return "<td></td><td></td>"
    text, tint = escape(line), "none" if tag == "equal" else colour.format(0.13)
    if tag == "replace" and other:
        mine, theirs = (re.findall(r"\w+|\W", side) for side in (line, other))
        text = ""
        for change, start, end, _, _ in Matcher(mine, theirs).get_opcodes():
            words = escape("".join(mine[start:end]))
            text += (
                words
                if change == "equal"
                else f'<span style="background:{colour.format(0.35)}">{words}</span>'
            )
    return (
        f'<td style="{_CELL};text-align:right;opacity:.6">{index + 1}</td>'
        f'<td style="{_CELL};background:{tint}">{text}</td>'
    )
