"""Reading and writing the end tokens in a model's folder, at which transformers and `generate` stop."""

from pathlib import Path

from forge_lab.data.conversations.chat import answer_end_id
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.storage import read_json, write_json

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"


def declared_end_ids(path: Path) -> list[int]:
    """Return the `eos_token_id` in the JSON file at `path` as a list, which is empty if there is none."""
    declared = read_json(path).get("eos_token_id") if path.is_file() else None
    ids = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if not all(isinstance(token, int) for token in ids):
        raise ForgeError(
            f"eos_token_id in {path} must be a whole number or a list of them, not {declared!r}."
        )
    return ids


def with_taught_end_ids(declared: list[int], tokenizer: Tokenizer) -> int | list[int]:
    """Return an `eos_token_id` with the `declared` ids and those that training with `tokenizer` teaches.

    A document ends with the tokenizer's end token, and an answer with the chat template's, which a base
    model's files often leave out.
    """
    ids = list(dict.fromkeys([*declared, tokenizer.eos_id, answer_end_id(tokenizer)]))
    return ids if len(ids) > 1 else ids[0]


def record_end_ids(folder: Path, tokenizer: Tokenizer) -> None:
    """Add the end tokens that training teaches to the generation_config.json in `folder`.

    A folder without a config.json, such as an adapter's, is left as it is.
    """
    if not (folder / CONFIG_FILE).is_file():
        return
    path = folder / GENERATION_FILE
    declared = declared_end_ids(path) or declared_end_ids(folder / CONFIG_FILE)
    content = read_json(path) if path.is_file() else {}
    content.pop("_from_model_config", None)  # it lets transformers rebuild this file from config.json
    write_json(path, content | {"eos_token_id": with_taught_end_ids(declared, tokenizer)})
