import ast

import nbformat
import pytest

from forge_lab import settings
from forge_lab.launch.notebooks import (
    assign_parameters,
    find_notebooks,
    read_parameter_file,
    shipped_notebooks,
)


@pytest.mark.parametrize("path", shipped_notebooks(), ids=lambda path: path.stem)
def test_a_notebooks_parameters_are_its_declared_settings(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert code[0].metadata.tags == ["parameters"]
    literals = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(code[0].source).body}
    classes = [getattr(settings, name) for name in notebook.metadata.forge_lab.settings]
    assert literals.keys() == {name for kind in classes for name in kind.model_fields}
    assert {"preset", "work_dir", "seed"} <= literals.keys()
    for kind in classes:
        assert "auto" not in kind.from_notebook(literals).given().values()

    # A cell that rebound a parameter would break the validating cell when it is run again.
    later = ast.walk(ast.parse("\n".join(cell.source for cell in code[1:])))
    assert not literals.keys() & {
        n.id for n in later if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    }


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
