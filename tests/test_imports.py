import subprocess
import sys

import pytest

OPTIONAL = [
    "IPython",
    "ipywidgets",
    "papermill",
    "matplotlib",
    "datasets",
    "bitsandbytes",
    "triton",
    "transformers",
]


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "forge_lab, forge_lab.cli, forge_lab.runs, forge_lab.settings, forge_lab.recipes.convert, "
            "forge_lab.api, forge_lab.widgets",
            ["torch"],
        ),
        (
            "forge_lab.training, forge_lab.decoding, forge_lab.recipes.pretrain, forge_lab.recipes.generate",
            OPTIONAL,
        ),
        ("forge_lab.kernels.ternary, forge_lab.recipes.qat, forge_lab.recipes.export", [*OPTIONAL, "gguf"]),
    ],
)
def test_modules_import_where_packages_are_absent(modules, absent):
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
