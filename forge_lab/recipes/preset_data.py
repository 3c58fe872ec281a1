"""The notebooks' default data for each preset. The first notebook that needs it converts it."""

from pathlib import Path
from typing import Any

from forge_lab.data.shards import MANIFEST, UNFINISHED, Shards, has_our_file, holds_shards
from forge_lab.data.text.corpus import STDLIB, STDLIB_FUNCTIONS, Corpus
from forge_lab.paths import user_path
from forge_lab.recipes.convert import convert
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ConvertSettings

_Preset = tuple[str, dict[str, Any]]  # a source, and the settings to convert it with
TEXT: dict[str, _Preset] = {
    "smoke": (STDLIB, {"vocab_size": 1024, "max_documents": 40, "val_fraction": 0.1}),
    "cpu": (STDLIB, {"vocab_size": 4096, "val_fraction": 0.05}),
    "gpu": ("codeparrot/codeparrot-clean", {"max_documents": 400_000, "val_fraction": 0.005}),
}
INSTRUCTIONS: dict[str, _Preset] = {
    "smoke": (STDLIB_FUNCTIONS, {"max_documents": 200, "val_fraction": 0.1, "shard_tokens": 20_000}),
    "cpu": (STDLIB_FUNCTIONS, {"val_fraction": 0.05, "shard_tokens": 250_000}),
    "gpu": ("Open-Orca/SlimOrca", {"val_fraction": 0.005, "shard_tokens": 10_000_000}),
}


def preset_shards(
    workspace: Workspace,
    data_dir: Path | None = None,
    source: str | None = None,
    settings: ConvertSettings | None = None,
) -> Shards:
    """Return a notebook's text shards, converting the text first if they do not exist.

    Existing shards are opened as they are, unless `source` or a setting other than the seed is given.

    Args:
        workspace: Its preset chooses the default text and its size.
        data_dir: The shards' folder. By default it is in the workspace.
        source: Anything that `convert` reads, in place of the preset's text.
        settings: Conversion settings, which override the preset's.
    """
    out, settings = data_dir or workspace.shards_dir, settings or ConvertSettings()
    if data_dir is None and source and not _is_text(source, settings):
        # Later notebooks expect text in the usual place.
        out = out.with_name(f"{out.name}_{Path(source).stem}")
    if source is None and settings.given().keys() <= {"seed"} and _is_complete(out):
        return Shards(out)
    return _convert(TEXT[workspace.preset], source, out, settings.with_defaults({"seed": workspace.seed}))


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
    return _convert(INSTRUCTIONS[workspace.preset], source, out, settings)


def _is_text(source: str, settings: ConvertSettings) -> bool:
    """Return whether the source is plain text, rather than instructions or ids without a tokenizer."""
    if holds_shards(user_path(source)):
        shards = Shards(source)
        return not shards.labelled and bool(shards.tokenizer or settings.tokenizer)
    return isinstance(next(iter(Corpus([source], settings)), ""), str)


def _is_complete(folder: Path) -> bool:
    """Return whether the folder holds shards whose conversion has finished."""
    return has_our_file(folder, MANIFEST) or (holds_shards(folder) and not (folder / UNFINISHED).exists())


def _convert(preset: _Preset, source: str | None, out: Path, settings: ConvertSettings) -> Shards:
    """Convert `source`, or else the preset's own source, with the preset's values as default settings."""
    default_source, defaults = preset
    if source and holds_shards(user_path(source)):
        defaults = {}  # their vocabulary and split are their own
    elif source not in (None, default_source):  # a preset never cuts the user's own corpus short
        defaults = {name: value for name, value in defaults.items() if name != "max_documents"}
    return convert([source or default_source], out, settings.with_defaults(defaults))
