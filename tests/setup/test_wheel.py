"""The wheel holds all that the notebooks need outside a checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

CHECKOUT = Path(__file__).parents[2]
PROGRAM = """
import forge_lab as fl, forge_lessons
print(fl.__file__, forge_lessons.__file__, *fl.init("copies")[0], sep="\\n")
"""


def test_it_has_the_package_the_lessons_and_the_notebooks(tmp_path):
    [wheel] = WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    environ = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environ, text=True)
    package, lessons, *copies = map(Path, printed.splitlines())
    assert package.is_relative_to(site) and lessons.is_relative_to(site)
    assert {path.name for path in copies} == {path.name for path in CHECKOUT.glob("notebooks/[0-9]*.ipynb")}
    assert (package.parent / "__init__.pyi").is_file()
