"""The tokenizer that is saved with shards and checkpoints, and identified by its hash."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from forge_lab.checksums import refuse_damaged
from forge_lab.errors import ForgeError, first_line
from forge_lab.paths import user_path
from forge_lab.storage import atomic_write, read_json, write_json
from forge_lab.upgrade import upgrade

DEFINITION = "tokenizer.json"
CONFIG = "tokenizer_config.json"
_OLDER_CONFIG = "special_tokens_map.json"
# A key of the config. If it is false, or missing from our shards or checkpoint, `begin_ids` holds at most the
# `bos_token`: that model never saw the other tokens.
WHOLE_PREFIX = "whole_prefix"
END_OF_TEXT = "<|endoftext|>"
# A trained BPE gives these the first ids, in this order.
RESERVED = (
    END_OF_TEXT,
    "<|pad|>",
    "<|mask|>",
    "<|fim_prefix|>",
    "<|fim_middle|>",
    "<|fim_suffix|>",
    "<|file_sep|>",
)
# A byte-level vocabulary shows each visible byte as itself, and the others as the letters from U+0100 on.
_BYTE_OF_LETTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))
_TOKENIZER_FILES = (DEFINITION, CONFIG, "tokenizer.model", "spiece.model", "vocab.json")
# At most 256 characters, ending where a word ends if one does. BPE training is quadratic in a word's length.
_TRAINING_PIECE = re.compile(r".{1,256}(?:\Z|(?<=\S)(?=[ \n]))|.{1,256}", re.DOTALL)
INCOMPLETE = "\ufffd"  # what a tokenizer gives for part of a character's bytes
_CONTEXT_TOKENS = 8
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_TRANSFORMERS_CLASS = "PreTrainedTokenizerFast"  # the class that loads tokenizer.json unchanged
# Qwen's pattern for splitting a text into words.
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KNOWN_SPLITS = (_QWEN, _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))  # the second is Llama 3's


class Tokenizer:
    """Converts text to ids and back. It adds no token itself, and text that spells a special token stays text.

    Args:
        definition: The content of a tokenizer.json.
        config: The special tokens by role (`eos_token` at least) and any chat template, as in
            tokenizer_config.json.
    """

    def __init__(self, definition: str, config: Mapping[str, Any]) -> None:
        self._definition = definition
        self.config = dict(config)
        self.backend = _build_backend(json.loads(definition), self.config["eos_token"])
        eos_id = self.backend.token_to_id(self.config["eos_token"])
        if eos_id is None:
            raise ValueError(f"its end token {self.config['eos_token']} is not in its vocabulary")
        self.eos_id: int = eos_id
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[str, dict[str, Any]]]:
        return Tokenizer, (self._definition, self.config)  # pickling the backend would lose its options

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Tokenizer:
        """Train a byte-level BPE.

        Args:
            texts: The documents to learn the merges from.
            vocab_size: The number of ids, including the 256 bytes and `RESERVED`. A small corpus may give fewer.
        """
        if vocab_size < 256 + len(RESERVED):
            raise ForgeError(f"A byte-level BPE needs a vocab_size of {256 + len(RESERVED)} or more.")
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=list(RESERVED),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator((m[0] for text in texts for m in _TRAINING_PIECE.finditer(text)), trainer)
        roles = {"eos_token": END_OF_TEXT, "pad_token": RESERVED[1], "mask_token": RESERVED[2]}
        return cls(backend.to_str(), roles)

    @classmethod
    def from_pretrained(cls, name_or_path: str | Path, *, trust_remote_code: bool = False) -> Tokenizer:
        """Load a tokenizer.

        Args:
            name_or_path: A folder (shards, a checkpoint, any Hugging Face tokenizer), a tokenizer.json or a Hub
                name.
            trust_remote_code: Run the Python code that comes with the tokenizer.
        """
        refuse_damaged(path := user_path(name_or_path))
        if path.name == DEFINITION and (path.parent / CONFIG).is_file():
            path = path.parent
        elif (path / DEFINITION).is_file() and not (path / CONFIG).is_file():
            path = path / DEFINITION
        try:
            if path.is_file():
                return cls._with_end_token(tokenizers.Tokenizer.from_file(str(path)), {})
            config = read_json(path / CONFIG) if (path / CONFIG).is_file() else {}
            if _is_ours(path):
                config = upgrade("tokenizer", config)
            if _loads_without_transformers(path, config):
                return cls((path / DEFINITION).read_text("utf-8"), _completed_config(path, config))
            return cls._through_transformers(
                str(path) if path.exists() else str(name_or_path), trust_remote_code
            )
        except ForgeError:
            raise
        except Exception as error:  # tokenizers raises bare Exceptions, and the Hub's client many kinds
            raise ForgeError(
                f"Cannot load the tokenizer {name_or_path}: {first_line(error)}. "
                "Give a folder that holds a tokenizer.json, or the name of a model on the Hub."
            ) from None

    @classmethod
    def _through_transformers(cls, name: str, trust_remote_code: bool) -> Tokenizer:
        """Load a tokenizer with transformers, and keep its fast backend, special tokens and chat template."""
        import transformers  # takes seconds, and our own tokenizers do not need it
        from transformers.models.auto.tokenization_auto import get_tokenizer_config

        stored, model = get_tokenizer_config(name), Path(name) / "config.json"
        kind = str(stored.get("tokenizer_class"))
        has_code = "auto_map" in stored or (model.is_file() and "auto_map" in read_json(model))
        # Dream, SDAR and similar models ship code, but their tokenizer is Qwen2's, which needs none.
        is_qwen = has_code and not trust_remote_code and kind.startswith(("DreamTokenizer", "Qwen2Tokenizer"))
        loader: Any = transformers.Qwen2Tokenizer if is_qwen else transformers.AutoTokenizer
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # its advice would fill a notebook
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                loaded = loader.from_pretrained(name, trust_remote_code=trust_remote_code)
        finally:
            transformers.logging.set_verbosity(verbosity)
        config = {role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)}
        if "eos_token" not in config and loaded.sep_token:
            config["eos_token"] = str(loaded.sep_token)
        if loaded.chat_template:
            config["chat_template"] = loaded.chat_template
        return cls._with_end_token(loaded.backend_tokenizer, config)

    @classmethod
    def _with_end_token(cls, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> Tokenizer:
        """Build a tokenizer. If `config` names no end token, take a usual one from the vocabulary, or add one."""
        if "eos_token" not in config:
            usual = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
            config["eos_token"] = next((t for t in usual if backend.token_to_id(t) is not None), END_OF_TEXT)
            backend.add_special_tokens([config["eos_token"]])
        return cls(backend.to_str(), config)

    def with_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        """Return a tokenizer that also has `tokens`. New ones get the next ids, and no other id changes."""
        backend = tokenizers.Tokenizer.from_str(self._definition)
        if not (new := [token for token in tokens if backend.token_to_id(token) is None]):
            return self
        backend.add_special_tokens(new)
        return Tokenizer(backend.to_str(), self.config)

    @cached_property
    def required_vocab_size(self) -> int:
        """The rows that an embedding must have: `vocab_size`, less the added tokens at the vocabulary's end.

        Many models have no row for those, such as CodeLlama for the <FILL_ME> that transformers adds.
        """
        optional = self.backend.get_added_tokens_decoder().keys() - {self.eos_id, *self.begin_ids}
        return 1 + max(set(self.backend.get_vocab().values()) - optional)

    def check_embedding(self, used: Iterable[Sequence[int] | np.ndarray], size: int, model: object) -> None:
        """Raise unless an embedding of `size` rows is large enough for this tokenizer and the ids in `used`.

        `used` is read only if the tokenizer has more ids than that. `model` is named in the message.
        """
        if self.vocab_size <= size:
            return
        if self.required_vocab_size > size:
            raise ForgeError(
                f"The tokenizer has {self.vocab_size:,} ids, and {model} only {size:,}. Use the model's own "
                f"tokenizer: save it in the model's folder, and convert text with `--tokenizer {model}`."
            )
        for ids in used:
            if len(ids) and (largest := int(np.max(ids))) >= size:
                raise ForgeError(
                    f"The data holds {self.backend.id_to_token(largest)} (id {largest:,}), and the embedding of "
                    f"{model} has only {size:,} rows. Remove that token from the data or the chat template."
                )

    def save_pretrained(self, folder: Path) -> None:
        """Write to `folder` the two files that `transformers.AutoTokenizer` loads."""
        with atomic_write(folder / DEFINITION) as file:
            file.write(self._definition.encode())
        write_json(
            folder / CONFIG, {WHOLE_PREFIX: True, **self.config, "tokenizer_class": _TRANSFORMERS_CLASS}
        )

    @cached_property
    def sha256(self) -> str:
        """Hash of the definition, whatever its key order and white space."""
        return hashlib.sha256(json.dumps(json.loads(self._definition), sort_keys=True).encode()).hexdigest()

    @cached_property
    def missing_bytes(self) -> bytes:
        """The bytes that a byte-level vocabulary lacks, and drops from any text. SmolLM2's lacks some."""
        if not isinstance(self.backend.decoder, decoders.ByteLevel):
            return b""
        letters = pre_tokenizers.ByteLevel.alphabet()
        return bytes_of("".join(letter for letter in letters if self.backend.token_to_id(letter) is None))

    @cached_property
    def begin_ids(self) -> list[int]:
        """The tokens that this tokenizer puts before every text, such as Llama's <s> or GLM's [gMASK]<sop>."""
        text = self.backend.encode("", add_special_tokens=False)
        text.pad(1, pad_id=self.vocab_size)  # an id that no token has stands for the text
        ids = self.backend.post_process(text).ids
        ids = ids[: ids.index(self.vocab_size)]
        if self.config.get(WHOLE_PREFIX, True):
            return ids
        return [token for token in ids[:1] if self.backend.id_to_token(token) == self.config.get("bos_token")]

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, without a begin or an end token."""
        return self.backend.encode(check_text(text), add_special_tokens=False).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode the start of a document: `begin_ids`, then `text`."""
        return self.begin_ids + self.encode(text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Apply `encode` to each text, on all cores."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, with special tokens spelled out."""
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def encode_piece(self, text: str) -> list[int]:
        """Encode text from the middle of a document: without the space that some tokenizers put in front."""
        return self.piece_backend.encode(check_text(text), add_special_tokens=False).ids

    def encode_pieces(self, texts: list[str]) -> list[list[int]]:
        """Apply `encode_piece` to each text, on all cores."""
        return [
            encoding.ids for encoding in self.piece_backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def decode_piece(self, ids: Sequence[int]) -> str:
        """Decode ids from the middle of a document, keeping a space at their start."""
        return self.piece_backend.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def piece_backend(self) -> tokenizers.Tokenizer:
        """`backend`, without the space that some tokenizers put in front of a text."""
        definition = json.loads(self._definition)
        steps = {
            key: _without_leading_space(definition[key]) for key in ("normalizer", "pre_tokenizer", "decoder")
        }
        return _build_backend(definition | steps, self.config["eos_token"])

    def text_after(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Return the text that `ids` add to `prompt`. Decoded alone, they could lose their first space."""
        start = max(len(prompt) - _CONTEXT_TOKENS, 0)
        while (before := self.decode(prompt[start:])).startswith(INCOMPLETE) and start:
            start -= 1
        whole = self.decode([*prompt[start:], *ids])
        return whole[len(before) :] if whole.startswith(before) else self.decode_piece(ids)

    def count_bytes(self, ids: Sequence[int], previous: int | None = None) -> int:
        """Count the UTF-8 bytes of the text that `ids` encode. Special tokens count as none.

        Args:
            ids: Tokens, which may begin or end inside a character.
            previous: The token before them, if they do not begin a text.
        """
        added = self.backend.get_added_tokens_decoder()
        if not isinstance(self.backend.decoder, decoders.ByteLevel):
            special = {number for number, token in added.items() if token.special}
            # Any token for one byte stands for all of them, since part of a character cannot be decoded.
            letter, count = self.backend.token_to_id("<0x41>") or 0, 0
            decode = self.decode if previous is None or previous in special else self.decode_piece
            for is_special, run in groupby(ids, special.__contains__):
                same = [letter if BYTE_TOKEN.fullmatch(self.backend.id_to_token(i) or "") else i for i in run]
                count += 0 if is_special else len(decode(same).encode())
                decode = self.decode  # a text begins after a special token
            return count
        # One letter of a byte-level token is one byte, so ids that stop inside a character count exactly.
        plain = sum(len(self.backend.id_to_token(i) or "") for i in ids if i not in added)
        return plain + sum(len(added[i].content.encode()) for i in ids if i in added and not added[i].special)


def tokenizer_in(folder: Path, trust_remote_code: bool = False) -> Tokenizer | None:
    """Load the tokenizer in a folder of a model or of shards, in any format. Return None if it has none."""
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        return None
    return Tokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def tokenizer_for(model: Path, of_shards: Tokenizer | None) -> Tokenizer | None:
    """Return the tokenizer with which to train the model in this folder on shards, or raise if they do not match.

    That is the shards' own, unless they bring none or the model's has since gained special tokens.
    """
    of_model = tokenizer_in(model)
    if not (of_model and of_shards and vocabularies_differ(of_model, of_shards)):
        return of_shards or of_model
    if not extends(of_model, of_shards):
        raise ForgeError(
            f"The shards have another vocabulary than {model}. Convert them again with `--tokenizer {model}`."
        )
    return of_model


def extends(newer: Tokenizer, older: Tokenizer) -> bool:
    """Return whether `newer` has the vocabulary of `older`, with at most some special tokens after it."""
    added = newer.backend.get_added_tokens_decoder().keys()
    vocabulary = newer.backend.get_vocab().items()
    shared = {token: id_ for token, id_ in vocabulary if id_ < older.vocab_size or id_ not in added}
    return shared == older.backend.get_vocab()


def check_text(text: str) -> str:
    """Return `text`, unless it holds a byte that was not valid UTF-8, as a command line can."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ForgeError(
            f"The text is not valid UTF-8 after {text[: error.start][-30:]!r}. "
            "Convert it first, for example with `iconv -f cp1252 -t utf-8`."
        ) from None
    return text


def vocabularies_differ(one: Tokenizer | None, other: Tokenizer | None) -> bool:
    """Return whether both tokenizers exist, and give some token different ids."""
    return one is not None and other is not None and one.backend.get_vocab() != other.backend.get_vocab()


def has_known_pretokenizer(tokenizer: Tokenizer) -> bool:
    """Return whether this is a byte-level BPE that splits words as GPT-2, StarCoder, Qwen or Llama 3 does."""
    definition = json.loads(tokenizer.backend.to_str())
    model, splitter = definition["model"], definition["pre_tokenizer"] or {}
    *earlier, last = splitter.get("pretokenizers") or [splitter]
    patterns = [step for step in earlier if step["type"] != "Digits"]
    known = [
        step
        for step in patterns
        if step.get("pattern", {}).get("Regex") in _KNOWN_SPLITS
        and step["behavior"] == "Isolated"
        and not step["invert"]
    ]
    return bool(
        model["type"] == "BPE"
        and not any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
        and (definition["normalizer"] or {"type": "NFC"})["type"] == "NFC"
        and (definition["decoder"] or {}).get("type") == last.get("type") == "ByteLevel"
        and not last["add_prefix_space"]
        and patterns == known
        and len(known) + last.get("use_regex", True) == 1
        and all(
            token["special"] or not (token["lstrip"] or token["rstrip"] or re.search(r"\s", token["content"]))
            for token in definition["added_tokens"]
        )
    )


def bytes_of(token: str) -> bytes:
    """Return the bytes that a token of a byte-level vocabulary encodes."""
    return token.translate(_BYTE_OF_LETTER).encode("latin-1", errors="replace")


def _is_ours(folder: Path) -> bool:
    """Return whether a folder holds shards or a checkpoint."""
    return (folder / "manifest.json").exists() or (folder / "training_state.json").exists()


def _loads_without_transformers(folder: Path, config: dict[str, Any]) -> bool:
    """Return whether transformers would use the folder's tokenizer.json unchanged, so that we need not import it."""
    if config.get("tokenizer_class") != _TRANSFORMERS_CLASS or not isinstance(config.get("eos_token"), str):
        return False
    if _is_ours(folder):
        return True  # shards and checkpoints record this file's hash, so it must load unchanged
    if any((folder / name).exists() for name in ("additional_chat_templates", "added_tokens.json")):
        return False
    added = {token["content"] for token in read_json(folder / DEFINITION)["added_tokens"]}
    older = read_json(folder / _OLDER_CONFIG) if (folder / _OLDER_CONFIG).is_file() else {}
    return _named_tokens(config) | _named_tokens(older) <= added  # transformers would add the others


def _named_tokens(config: dict[str, Any]) -> set[str]:
    """Return every special or added token that a tokenizer's config mentions."""
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"):
        listed = config.get(key) or []
        tokens += listed.values() if isinstance(listed, dict) else listed
    return {t["content"] if isinstance(t, dict) else t for t in tokens if isinstance(t, (dict, str))}


def _completed_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Add to `config` what transformers keeps in other files, and turn each special token into a string."""
    if (older := folder / _OLDER_CONFIG).is_file():
        config = {role: token for role, token in read_json(older).items() if role.endswith("_token")} | config
    if (template := folder / "chat_template.jinja").is_file():
        config = config | {"chat_template": template.read_text("utf-8")}
    spelled = {k: v["content"] for k, v in config.items() if k.endswith("_token") and isinstance(v, dict)}
    return config | spelled


def _build_backend(definition: dict[str, Any], eos_token: str) -> tokenizers.Tokenizer:
    """Build the `tokenizers` object, set to encode a special token's string as ordinary text."""
    for token in definition.get("added_tokens", []):
        # Qwen does not mark its sentinels as special, so their strings in a text would be encoded as sentinels.
        token["special"] |= token["content"] == eos_token or bool(
            re.fullmatch(r"<\|.+\|>|<fim[_-]\w+>|▁?<(PRE|MID|SUF|EOT)>", token["content"])
        )
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    return backend


def _without_leading_space(step: Any) -> Any:
    """Rewrite a normalizer, pre-tokenizer or decoder so that it neither adds nor strips a leading space."""
    if isinstance(step, list):
        return [kept for inner in step if (kept := _without_leading_space(inner)) is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") in ("Prepend", "Strip"):
        return None
    if step.get("type") == "Metaspace":
        return {key: value for key, value in step.items() if key != "add_prefix_space"} | {
            "prepend_scheme": "never"
        }
    changed = {key: _without_leading_space(value) for key, value in step.items()}
    return changed | {"add_prefix_space": False} if step.get("add_prefix_space") else changed
