import ast
import re
from importlib.util import find_spec

import nbformat
import pytest

from forge_lab.errors import ForgeError
from forge_lab.lab import Lab
from forge_lab.launch.notebooks import (
    assign_parameters,
    find_notebooks,
    read_notebook,
    read_parameter_file,
    shipped_notebooks,
)

from support import global_names


@pytest.mark.parametrize("path", shipped_notebooks(), ids=lambda path: path.stem)
def test_a_notebooks_parameters_are_its_declared_settings(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert code[0].metadata.tags == ["parameters"]
    literals = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(code[0].source).body}
    classes = read_notebook(path)[0]
    declared = {name for kind in classes for name in kind.model_fields}
    assert literals.keys() <= declared
    assert code[0].source.startswith("# Parameters. ") and len(code[0].source.splitlines()) <= 25
    assert "lab = fl.Lab.from_parameters()" in code[1].source
    assert {"preset", "work_dir", "seed"} <= literals.keys()
    for kind in classes:  # whichever is read first, no setting is taken for a misspelling of one of its own
        lab = Lab(**dict.fromkeys(declared, "auto") | literals)
        assert "auto" not in [value for name, value in lab.settings(kind).given().items() if name != "prompt"]

    # A variable with a setting's name would be taken for that setting when the settings cell is run again.
    assert not declared & global_names(code[1:])


@pytest.mark.parametrize("path", shipped_notebooks(), ids=lambda path: path.stem)
def test_a_notebook_has_the_parts_of_a_lesson(path):
    cells = nbformat.read(path, 4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    assert re.search(r"lab\.(show|job|pretrain|qat|tune)\(", code[1])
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
    assert ("Timer(" if path.name.startswith("08") else "lab.sweep(") in variant  # 08 trains nothing


def test_all_notebooks_together_import_from_few_modules():
    modules = set()
    for path in shipped_notebooks():
        code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module in (
                "forge_lab",
                "forge_lab.recipes",
                "forge_lessons",
            ):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)  # these count as modules too
                modules |= {name if find_spec(name) else node.module for name in inner}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    ours = sorted(name for name in modules if name.startswith("forge_"))
    assert len(ours) < 20, ours


def test_metadata_that_names_no_settings_class_is_refused(tmp_path):
    notebook = nbformat.v4.new_notebook(metadata={"forge_lab": {"settings": ["SortingSetings"]}})
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    with pytest.raises(ForgeError, match="SortingSetings, which is not a settings class"):
        assign_parameters([tmp_path / "mine.ipynb"], {})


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
