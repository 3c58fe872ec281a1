import ast
import re

import nbformat
import pytest

from forge_lab import settings
from forge_lab.errors import ForgeError
from forge_lab.launch.notebooks import (
    assign_parameters,
    find_notebooks,
    read_parameter_file,
    shipped_notebooks,
)
from forge_lab.settings.notebook import refuse_misspelt

from support import global_names


@pytest.mark.parametrize("heading", ["# Parameters. Edit them.", "# Mine"])
def test_a_deleted_parameter_no_longer_counts(heading):
    namespace = {"In": []}

    def given_after(*cells):
        for cell in cells:
            namespace["In"].append(cell)
            exec(cell, namespace)
        return settings.PretrainSettings.from_notebook(namespace).given()

    cell = f"{heading}\npreset = work_dir = 'auto'\nresume = True\nseed = max_steps = 'auto'"
    assert given_after(cell + "\noptimizer = 'adamw'") == {"resume": True, "optimizer": "adamw"}
    assert given_after("max_lr = 0.5")["max_lr"] == 0.5  # from a scratch cell, until the next Run All
    assert given_after(cell) == {"resume": True}
    assert given_after(cell, "preset, work_dir = 'cpu', 'w'") == {"resume": True}
    injected = "# Parameters\npreset = 'smoke'\nwork_dir = 'w'\nmax_steps = 3\n"
    assert given_after(cell, injected) == {"resume": True, "max_steps": 3}


@pytest.mark.parametrize("path", shipped_notebooks(), ids=lambda path: path.stem)
def test_a_notebooks_parameters_are_its_declared_settings(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert code[0].metadata.tags == ["parameters"]
    literals = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(code[0].source).body}
    classes = [getattr(settings, name) for name in notebook.metadata.forge_lab.settings]
    declared = {name for kind in classes for name in kind.model_fields}
    assert literals.keys() <= declared
    assert code[0].source.startswith("# Parameters. ") and len(code[0].source.splitlines()) <= 25
    assert "refuse_misspelt(globals())" in code[1].source
    assert {"preset", "work_dir", "seed"} <= literals.keys()
    for kind in classes:
        assert "auto" not in kind.from_notebook(literals).given().values()

    # A variable with a setting's name would be taken for that setting when the settings cell is run again.
    assert not declared & global_names(code[1:])


@pytest.mark.parametrize("path", shipped_notebooks(), ids=lambda path: path.stem)
def test_a_notebook_has_the_parts_of_a_lesson(path):
    cells = nbformat.read(path, 4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    assert "settings_table(" in code[1]
    assert not re.search(r"forge_lab\.launch|\.detach\b(?!\()|if trained", "\n".join(code))
    if path.name < "03":
        return
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert re.search(r"et al\.,? \(?20\d\d", text), "it names no paper"
    assert any(re.search(r"^ *assert |assert_close\(", source, re.MULTILINE) for source in code)

    *_, own, closing = (i for i, cell in enumerate(cells) if cell.source.startswith("## "))
    assert cells[own].source.startswith("## Try your own")
    assert cells[closing].source.startswith("## What to change next")
    variant = cells[own + 1].source
    assert any(isinstance(line, ast.ClassDef | ast.FunctionDef) for line in ast.parse(variant).body)
    assert ("Timer(" if path.name.startswith("08") else "train_variants(") in variant  # 08 trains nothing


def test_a_misspelt_line_in_the_parameters_cell_is_refused():
    def check(*cells):
        refuse_misspelt({"PretrainSettings": settings.PretrainSettings, "In": ["", *cells, "max_step = 1"]})

    with pytest.raises(ForgeError, match=r"no setting max_step\. Did you mean max_steps"):
        check("# Parameters\nseed = 1", "# Parameters\nmax_step = 5")
    check("# Parameters\nmax_step = 5", "# Parameters\nmax_steps = 5\nmy_own = 3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("all -p max_step 5", "Did you mean max_steps?"),
        ("02 -p max_steps 5", "There is no parameter max_steps in 02_shard_conversion"),
        ("all -p max_steps many", "max_steps cannot be 'many'"),
        ("all -p preset huge", "preset cannot be 'huge'"),
    ],
)
def test_a_bad_parameter_is_refused_before_anything_starts(cli, tmp_path, arguments, message):
    assert message in cli("run", *arguments.split(), "-p", "work_dir", tmp_path, status=1)
    assert not list(tmp_path.iterdir())


def test_a_parameter_goes_to_the_notebooks_that_have_it():
    assigned = assign_parameters(
        find_notebooks(["1", "02", "04_sllm_pretraining"]), {"seed": "1", "max_lr": "1"}
    )
    assert [sorted(values) for values in assigned.values()] == [["seed"], ["seed"], ["max_lr", "seed"]]


def test_the_users_own_notebook_gets_typed_values(cli, tmp_path):
    cells = [
        nbformat.v4.new_code_cell(source) for source in ("a = b = c = d = e = 0", "print([a, b, c, d, e])")
    ]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "{mine}.ipynb")
    (tmp_path / "given.yaml").write_text("a: true\nb: 3e-4\nd: [1, null]\ne: 007")
    given = ["-f", tmp_path / "given.yaml", "-p", "a", "false", "-p", "c", "1e4", "-p", "work_dir", tmp_path]
    assert "[False, 0.0003, 10000, [1, None], '007']" in cli("run", tmp_path / "{mine}.ipynb", *given)


def test_a_parameter_file_keeps_words_as_typed(tmp_path):
    (tmp_path / "given.yaml").write_bytes("run_name: no\r\nmax_steps:\r\n".encode("utf-16"))
    assert read_parameter_file(tmp_path / "given.yaml") == {"run_name": "no", "max_steps": "null"}
