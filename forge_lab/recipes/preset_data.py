"""The notebooks' default data for each preset. The first notebook that needs it converts it."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from forge_lab.data.conversion.writing import OtherConversionError
from forge_lab.data.shards import MANIFEST, UNFINISHED, Shards, has_our_file, holds_shards
from forge_lab.data.text.corpus import STDLIB, STDLIB_FUNCTIONS
from forge_lab.paths import user_path
from forge_lab.presets import INSTRUCTIONS, TEXT, Source
from forge_lab.recipes.convert import convert
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ConvertSettings
from forge_lab.storage import read_json, write_json

logger = logging.getLogger(__name__)


def preset_shards(
    workspace: Workspace,
    data_dir: Path | None = None,
    source: str | None = None,
    settings: ConvertSettings | None = None,
) -> Shards:
    """Return a notebook's text shards, converting the text first if it has no shards or has changed.

    With a `source` or `settings`, as notebook 02 gives them, the result is the shards of exactly those. Without
    either, it is the text that was last chosen in that way. No shards are ever replaced, since a run may need them.

    Args:
        workspace: Its preset chooses the default text and its size.
        data_dir: The shards' folder. By default it is in the workspace. If it holds shards and no source or setting
            but the seed is given, their own source and settings apply.
        source: Anything that `convert` reads, in place of the preset's text.
        settings: Conversion settings, which override the preset's.
    """
    usual = workspace.shards_dir
    choice = usual.with_suffix(".json")  # names the folder of the text in use
    follows = source is None and settings is None
    settings = (settings or ConvertSettings()).with_defaults({"seed": workspace.seed})
    customised = source is not None or bool(settings.given().keys() - {"seed"})
    source, settings = _with_preset(TEXT[workspace.preset], source, settings)
    if data_dir:
        if customised or not _is_complete(data_dir):
            return convert([source], data_dir, settings)
        shards = Shards(data_dir)
        return convert(shards.sources, data_dir, _settings_of(shards)) if _has_own_files(shards) else shards

    last = usual.with_name(Path(read_json(choice).get("folder", usual)).name) if choice.is_file() else usual
    if follows and _is_complete(last):
        shards = Shards(last)
        if _has_own_files(shards):
            folders = chain([last], _numbered(_named_after(usual, shards.sources[0])))
            shards = _convert_into_first(folders, shards.sources, _settings_of(shards))
    else:
        folder = _named_after(usual, source) if customised else usual
        shards = _convert_into_first(_numbered(folder), [source], settings)
    # Later notebooks expect text, and not instructions or ids without a tokenizer.
    if shards.path != last and shards.tokenizer and not shards.labelled:
        write_json(choice, {"folder": shards.path.name})
    logger.info(
        "The shards in %s are made from %s.", shards.path, ", ".join(shards.sources) or "an unknown source"
    )
    return shards


def preset_instructions(
    workspace: Workspace, text: Shards | None = None, source: str | None = None
) -> Shards:
    """Return a notebook's instruction shards, converting them first if they do not exist.

    Args:
        workspace: Holds the result, in a folder named after the tokenizer. Its preset chooses the default data.
        text: The shards whose tokenizer is used. By default, those of `preset_shards`.
        source: Instruction data in place of the preset's. Shards are returned as they are.
    """
    text = text or preset_shards(workspace)
    if source and holds_shards(user_path(source)):
        return Shards(source)  # already tokenised, by a tokenizer of their own
    if text.labelled and not source:
        return text
    name = text.tokenizer.sha256[:8] if text.tokenizer else "own"
    label = f"{Path(source).stem}_" if source else ""
    out = workspace.shards_dir.with_name(f"{workspace.preset}_instructions_{label}{name}")
    if source is None and _is_complete(out):
        return Shards(out)
    folder = text.path if text.path.is_dir() else text.path.parent
    settings = ConvertSettings(tokenizer=folder.resolve() if text.tokenizer else None, seed=workspace.seed)
    source, settings = _with_preset(INSTRUCTIONS[workspace.preset], source, settings)
    return _convert_into_first(_numbered(out), [source], settings)


def _is_complete(folder: Path) -> bool:
    """Return whether the folder holds shards whose conversion has finished."""
    return has_our_file(folder, MANIFEST) or (holds_shards(folder) and not (folder / UNFINISHED).exists())


def _with_preset(
    preset: Source, source: str | None, settings: ConvertSettings
) -> tuple[str, ConvertSettings]:
    """Return `source`, or else the preset's own, and `settings` with the preset's values as their defaults."""
    default_source, defaults = preset
    if source and holds_shards(user_path(source)):
        defaults = {}  # their vocabulary and split are their own
    elif source not in (None, default_source):  # a preset never cuts the user's own corpus short
        defaults = {name: value for name, value in defaults.items() if name != "max_documents"}
    if source and _is_path(source):  # a later notebook may run in another folder
        source = str(user_path(source).absolute())
    return source or default_source, settings.with_defaults(defaults)


def _is_path(source: str) -> bool:
    return source not in (STDLIB, STDLIB_FUNCTIONS) and user_path(source).exists()


def _has_own_files(shards: Shards) -> bool:
    """Return whether the shards were made from files that are still there, and so may have been edited."""
    return bool(shards.sources) and all(map(_is_path, shards.sources))


def _settings_of(shards: Shards) -> ConvertSettings:
    return ConvertSettings(**(shards.manifest or {})["origin"]["settings"])


def _named_after(folder: Path, source: str) -> Path:
    label = re.sub(r"\W", "_", Path(source).stem)[:50]
    return folder.with_name(f"{folder.name}_{label}")


def _numbered(folder: Path) -> Iterator[Path]:
    """Yield NAME, NAME_2, NAME_3 and so on."""
    return chain([folder], (folder.with_name(f"{folder.name}_{number}") for number in count(2)))


def _convert_into_first(folders: Iterator[Path], sources: Sequence[str], settings: ConvertSettings) -> Shards:
    """Convert into the first of `folders` that is free, or that holds this conversion already."""
    while True:
        with suppress(OtherConversionError):
            return convert(sources, next(folders), settings)
