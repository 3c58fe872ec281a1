"""Run the baselines that the rules are compared with: AMD's hipify-perl and PyTorch's hipify."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration.toolchain import process


def hipify_perl(texts: Sequence[str]) -> list[str]:
    """Port each of `texts` as a `.cu` file with the hipify-perl on PATH."""
    if not (program := shutil.which("hipify-perl")):
        raise ForgeError(
            "There is no hipify-perl on PATH. Install ROCm, or run scripts/install_current_hip.sh."
        )
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.cu") for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode(errors="surrogateescape"))
        command = [program, "-inplace", "-quiet-warnings", *(path.name for path in paths)]
        status, output = process.run(command, Path(folder), 600 + 60 * len(paths)) if paths else (0, "")
        if status != 0:
            raise ForgeError(f"hipify-perl failed. Check its installation.\n{process.excerpt(output, 6)}")
        return [path.read_bytes().decode(errors="surrogateescape") for path in paths]


def hipify(text: str) -> str:
    """Port the CUDA source `text` with `torch.utils.hipify`. Kernel launches stay `<<<...>>>`."""
    from torch.utils.hipify import hipify_python

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        path = Path(folder).resolve() / "input.cu"
        # hipify's patterns need a character on both sides of a name.
        path.write_text(f"\n{text}\n", encoding="utf-8", errors="replace")
        results = hipify_python.hipify(
            str(path.parent),
            output_directory=str(path.parent),
            extra_files=[str(path)],
            hipify_extra_files_only=True,
            hip_clang_launch=True,
            is_pytorch_extension=True,
            show_progress=False,
        )
        ported = Path(results.pop(str(path)).hipified_path).read_text(encoding="utf-8")
    ported = ported.removeprefix(hipify_python.HIPIFY_C_BREADCRUMB)
    added, _, rest = ported.partition("\n")
    return (added + rest if added else rest).removesuffix("\n")
