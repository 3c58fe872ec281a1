"""Users keep the notebooks that they copied from a release. `v1` holds those of commit 27acae4, unchanged."""

from pathlib import Path

import nbformat
import pytest

from forge_lab import settings
from forge_lab.launch.notebooks import assign_parameters, find_notebooks

from support import global_names, outputs, start

RELEASED = sorted((Path(__file__).parent / "v1").glob("*.ipynb"))


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def test_they_run_on_todays_package(tmp_path):
    assert len(RELEASED) == 8
    # One benchmark is enough to reach all of notebook 08's cells.
    process = start(
        "run", *RELEASED, "-p", "preset", "smoke", "-p", "work_dir", tmp_path, "-p", "cases", "decode"
    )
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    for path in RELEASED:
        shown = outputs(tmp_path / "executed" / path.name)
        assert any("image/png" in output.get("data", {}) for output in shown), path.name


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_todays_notebook_takes_every_released_parameter(path):
    given = dict.fromkeys(global_names(code_cells(path)[:1]), "auto")
    [today] = find_notebooks([path.name[:2]])
    assert assign_parameters([today], given)[today] == given


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_no_newer_setting_has_the_name_of_one_of_their_variables(path):
    """`from_notebook` would take the variable for that setting when its cell is run again."""
    classes = [getattr(settings, name) for name in nbformat.read(path, 4).metadata.forge_lab.settings]
    assert not {name for kind in classes for name in kind.model_fields} & global_names(code_cells(path)[1:])
