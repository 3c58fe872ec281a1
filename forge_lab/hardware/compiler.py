"""Choosing the folder in which `torch.compile` caches compiled code."""

import logging
import os
import tempfile
from pathlib import Path

from forge_lab.paths import cache_folder

logger = logging.getLogger(__name__)
_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def keep_compiler_cache() -> None:
    """Keep compiled code in the user's cache folder, unless TORCHINDUCTOR_CACHE_DIR names another place.

    PyTorch's default is a temporary folder, which a restart empties.
    """
    chosen = Path(os.environ.get(_VARIABLE, ""))
    # Importing the compiler writes its default into the variable, so that value counts as unset.
    is_default = chosen.parent == Path(tempfile.gettempdir()) and chosen.name.startswith("torchinductor_")
    if os.environ.get(_VARIABLE) and not is_default:
        return
    folder = cache_folder() / "inductor"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.info("Compiled code is kept in a temporary folder (%s).", error)
    else:
        os.environ[_VARIABLE] = str(folder)
