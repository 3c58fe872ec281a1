"""Copy the widgets' JupyterLab extensions into the user's Jupyter folder, where every Jupyter of theirs finds them."""

import shutil
from importlib.metadata import files
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

for package, extension in (
    ("anywidget", "anywidget"),
    ("jupyterlab_widgets", "@jupyter-widgets/jupyterlab-manager"),
):
    manifest = next(
        file for file in files(package) or () if file.match(f"labextensions/{extension}/package.json")
    )
    target = Path(jupyter_data_dir(), "labextensions", extension)
    shutil.copytree(Path(manifest.locate()).parent, target, dirs_exist_ok=True)
    print(f"Installed {extension} in {target}")
