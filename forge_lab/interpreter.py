"""Starting Python in a child process that imports nothing from the current folder, and ends with its parent.

`python -m` and `python -c` search the current folder first, so a `torch.py` in a downloaded run would be executed.
A child runs this file as a script instead, which is why it imports only the standard library.
"""

import json
import os
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType
from typing import Any

GRACE_S = 30.0  # for an orphan to save its work, between SIGTERM and SIGKILL
POLL_S = 0.25


def python_command(
    function: str, *, private: Sequence[Path] = (), tied: bool = True, local: bool = False
) -> list[str]:
    """Return a command that exits with the result of `function()`. Words appended to it become `sys.argv[1:]`.

    The child has this process's `sys.path`, without the current folder.

    Args:
        function: Its name as `module:function`.
        private: Folders to treat as the current one is. The child takes from them only the modules that this
            process has imported, and those that the user's own code imports and that are not installed.
        tied: End the child, and its process group if it leads one, when this process dies. It must be a direct child.
        local: Let the user's code import from those folders even if this process cannot, as a notebook expects.
    """
    # An entry that is no file may be an editable install's marker.
    path = [os.path.realpath(entry) if os.access(entry or ".", os.F_OK) else str(entry) for entry in sys.path]
    hidden = [os.path.realpath(folder) for folder in (Path(), *private)]
    inherited = [folder for finder in sys.meta_path for folder in getattr(finder, "user_folders", ())]
    folders = [*inherited, *(folder for folder in hidden if local or folder in path)]
    imported = {
        name: folder
        for name, module in sys.modules.copy().items()
        if "." not in name and name != "__main__"
        for folder in _found_in(getattr(module, "__spec__", None))
        if folder in folders or name == "forge_lab"
    }
    for finder in sys.meta_path:  # what this process's own parent had imported
        imported |= getattr(finder, "user_modules", {})
    setup = {"path": path, "folders": folders, "imported": imported, "parent": tied and os.getpid()}
    return [sys.executable, "-u", __file__, json.dumps(setup), function]


def _found_in(spec: ModuleSpec | None) -> list[str]:
    """Return the folders of `sys.path` in which a top-level module was found."""
    if not isinstance(spec, ModuleSpec):
        return []
    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    return [os.path.realpath(Path(place).parent) for place in places]


class _UserFinder:
    """Finds the user's own modules, in folders that are not on `sys.path`."""

    def __init__(self, folders: list[str], modules: dict[str, str]) -> None:
        self.user_folders, self.user_modules = folders, modules

    def find_spec(self, name: str, path: object = None, _target: object = None) -> ModuleSpec | None:
        if name in self.user_modules:
            return PathFinder.find_spec(name, [self.user_modules[name]])
        if path is not None or not self._is_users(sys._getframe(1)):
            return None
        if any(finder.find_spec(name, None) for finder in sys.meta_path if finder is not self):
            return None
        if spec := PathFinder.find_spec(name, self.user_folders):
            self.user_modules[name] = _found_in(spec)[0]
        return spec

    def _is_users(self, frame: FrameType | None) -> bool:
        """Return whether the code that imports is the user's: a cell, a pickled function, or one of their modules."""
        while frame:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in ("importlib", "_frozen_importlib"):
                return package == "__main__" or (package in self.user_modules and package != "forge_lab")
            frame = frame.f_back
        return False


def _end_with(parent: int) -> None:
    """Wait for the parent's death, which no handler there would see after SIGKILL, and then end this process."""
    while os.getppid() == parent:
        time.sleep(POLL_S)
    deadline = time.monotonic() + GRACE_S
    while True:  # again and again, since a trainer takes the first as a request to save
        send = os.killpg if os.getpgrp() == os.getpid() else os.kill
        send(os.getpid(), signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
        time.sleep(POLL_S)


def _main() -> Any:
    setup, function = json.loads(sys.argv[1]), sys.argv[2]
    del sys.argv[1:3]
    configured = {os.path.realpath(entry) for entry in sys.path}  # by the installation, or by PYTHONPATH
    sys.path[:] = [entry for entry in setup["path"] if entry in configured or entry not in setup["folders"]]
    sys.meta_path.insert(0, _UserFinder(setup["folders"], setup["imported"]))
    if setup["parent"]:
        threading.Thread(
            target=_end_with, args=[setup["parent"]], name="forge_lab parent", daemon=True
        ).start()
    return pkgutil.resolve_name(function)()


if __name__ == "__main__":
    sys.exit(_main())
