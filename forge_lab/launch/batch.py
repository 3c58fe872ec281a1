"""Executing notebooks headlessly through papermill."""

import json
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat.sign import NotebookNotary
from papermill.iorw import papermill_io

from forge_lab.errors import ForgeError, TerminatedError
from forge_lab.interpreter import python_command
from forge_lab.keys import Hiding, hide_keys, keys_in
from forge_lab.launch.notebooks import assign_parameters, find_notebooks
from forge_lab.launch.progress import show_started_runs
from forge_lab.runs import STARTED_VARIABLE
from forge_lab.settings import NotebookSettings
from forge_lab.settings.notebook import read_settings
from forge_lab.storage import atomic_write

_MAX_SOCKET_PATH = 100
_SCHEME = "forge-lab:"  # papermill hands a path that begins with this to `_Writer`

# papermill knows only the names in the parameters cell. We check against all of a notebook's settings.
logging.getLogger("papermill").addFilter(lambda record: "unknown parameter" not in record.getMessage())


def run_notebooks(names: Sequence[str], parameters: Mapping[str, Any]) -> Iterator[Path]:
    """Check every name and parameter, then execute the notebooks in turn. Yields each executed copy."""
    assigned = assign_parameters(find_notebooks(names), parameters)
    folder = read_settings(NotebookSettings, parameters).work_dir.resolve() / "executed"
    for notebook in assigned:
        if notebook.resolve().parent == folder:
            raise ForgeError(f"{notebook} would be overwritten by its executed copy. Run a copy of it.")
        if sum(other.name == notebook.name for other in assigned) > 1:
            raise ForgeError(f"Two notebooks would be saved as {folder / notebook.name}. Rename one.")
    folder.mkdir(parents=True, exist_ok=True)
    for notebook, values in assigned.items():
        print(f"== {notebook.stem}", flush=True)
        _Execution(notebook, folder / notebook.name).run(values)
        yield folder / notebook.name


class _Writer:
    """Saves an executed notebook for papermill, without the keys in its parameters, cells and outputs."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    def write(self, text: str, path: str) -> None:
        with atomic_write(Path(self.pretty_path(path))) as file:
            file.write(json.dumps(hide_keys(json.loads(text), *self._keys), indent=1).encode() + b"\n")

    def pretty_path(self, path: str) -> str:
        return path.removeprefix(_SCHEME)


class _Execution:
    """Executes one notebook in its own kernel.

    By default papermill kills the kernel within seconds of a signal, possibly in the middle of a save. Here the
    signal is forwarded to the kernel, the running cell may finish, and no later cell starts.
    """

    def __init__(self, notebook: Path, copy: Path) -> None:
        self._notebook, self._copy = notebook, copy
        self._manager: AsyncKernelManager | None = None
        self._signal: int | None = None

    def run(self, parameters: dict[str, Any]) -> None:
        """Execute the notebook with `parameters`, forwarding signals, and raise `ForgeError` if a cell fails."""
        numbers = [
            n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN
        ]
        before = {number: signal.signal(number, self._forward) for number in numbers}
        try:
            with (
                tempfile.TemporaryDirectory(prefix="forge_lab_") as private,
                show_started_runs(started := Path(private) / "runs"),
                self._kernel_log(Path(private) / "log", keys_in(parameters)) as log,
            ):
                self._execute(parameters, Path(private) / "kernel", started, log)
        except (papermill.PapermillExecutionError, DeadKernelError) as error:
            self._raise_if_signalled()
            cause = hide_keys(_describe(error), *keys_in(parameters))
            raise ForgeError(f"{cause}\n{self._notebook.stem} failed: see {self._copy}") from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            if self._manager:
                _trust(self._copy)
        self._raise_if_signalled()

    @staticmethod
    @contextmanager
    def _kernel_log(path: Path, keys: Sequence[str]) -> Iterator[IO[bytes]]:
        """Yield a file for the kernel's own stderr, and show its end only if the kernel dies.

        The kernel's streams hold ipykernel's banner, and a second copy of what programs print, with any keys in it.
        """
        with path.open("wb") as log:
            try:
                yield log
            except RuntimeError:  # a DeadKernelError, or a plain one if it died as it started
                lines = hide_keys(path.read_text(errors="replace"), *keys).splitlines(keepends=True)
                sys.stderr.writelines(lines[-20:])
                raise

    def _execute(self, parameters: dict[str, Any], sockets: Path, started: Path, log: IO[bytes]) -> None:
        """Call papermill. `sockets` prefixes the kernel's socket files, and trainers list their runs in `started`."""
        execution = self

        class ThisInterpreter(AsyncKernelManager):
            """Starts a kernel in this Python. An installed kernel named python3 may be another environment's."""

            def __init__(self, **traits: Any) -> None:
                super().__init__(**traits, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
                if len(bytes(sockets)) < _MAX_SOCKET_PATH:  # Unix sockets, so that no TCP port is opened
                    self.transport, self.ip = "ipc", str(sockets)
                execution._manager = self

            def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
                kernel = python_command("ipykernel.kernelapp:launch_new_instance", local=True)
                flags = ["-f", self.connection_file, "--InteractiveShellApp.ignore_cwd=True"]
                return [*kernel, *flags, *(extra_arguments or [])]

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                # `independent` turns off ipykernel's own watch on its parent, which would exit without saving.
                environment = os.environ | {STARTED_VARIABLE: str(started)}
                environment.pop("JPY_PARENT_PID", None)
                options |= {"stdout": subprocess.DEVNULL, "stderr": log}
                await super().start_kernel(**options, env=environment, independent=True)

        keys, paths = keys_in(parameters), (str(self._notebook), f"{_SCHEME}{self._copy}")
        papermill_io.register(_SCHEME, _Writer(keys))
        papermill.execute_notebook(
            *(path.replace("{", "{{").replace("}", "}}") for path in paths),
            parameters,
            kernel_name="python3",
            language="python",
            kernel_manager_class=ThisInterpreter,
            on_cell_start=self._raise_if_signalled,
            progress_bar=False,
            stdout_file=Hiding(sys.stdout, *keys),
            stderr_file=Hiding(sys.stderr, *keys),
        )

    def _forward(self, number: int, _frame: object) -> None:
        """Handle a signal: remember it, and pass it on to the kernel and the programs that it started."""
        self._signal = number
        if pid := getattr(self._manager and self._manager.provisioner, "pid", None):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    def _raise_if_signalled(self, **_: Any) -> None:
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal:
            raise TerminatedError(f"Terminated in {self._notebook.stem}: see {self._copy}")


def _trust(copy: Path) -> None:
    """Sign an executed copy as trusted, as Jupyter does after a run, so that its animations play."""
    with suppress(OSError, sqlite3.Error):  # a batch job may have no home folder to keep signatures in
        notary = NotebookNotary()
        notary.sign(nbformat.read(copy, nbformat.NO_CONVERT))
        notary.store.close()


def _describe(error: Any) -> str:
    """Explain a cell's error, or the kernel's death, in one line."""
    if isinstance(error, DeadKernelError):
        return "The kernel died, most often for lack of memory. Try a smaller preset or batch_size."
    return str(error.evalue) if error.ename == "ForgeError" else f"{error.ename}: {error.evalue}"
