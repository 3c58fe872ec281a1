"""Writing a tokenizer as GGUF metadata, or refusing it if llama.cpp would give other ids.

llama.cpp does not read tokenizer.json. It has its own byte-level BPE, with a fixed list of named
pre-tokenizers, and its own SentencePiece.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gguf
from gguf import TokenType

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError

logger = logging.getLogger(__name__)
Step = dict[str, Any]  # a normalizer or a pre-tokenizer, as tokenizer.json has it
SPACE = "▁"  # how SentencePiece writes a space
_BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split_words(digits: str) -> list[Step]:
    pattern = {"Regex": _WORDS.replace("DIGITS", digits)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, _BYTE_LEVEL | {"use_regex": False}]


# By llama.cpp's name: the pre-tokenizer, and whether a word in the vocabulary is taken whole (`ignore_merges`).
_SPLITTERS: dict[str, tuple[list[Step], bool]] = {
    "gpt-2": ([_BYTE_LEVEL], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL], False),
    "qwen2": (_split_words(r"\p{N}"), False),
    "llama-bpe": (_split_words(r"\p{N}{1,3}"), True),
    "smaug-bpe": (_split_words(r"\p{N}{1,3}"), False),
}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# llama.cpp stops at these by their spelling, so they need none of a GGUF's three places for end tokens.
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int, end_ids: Sequence[int]) -> None:
    """Write the tokenizer of a model that has `size` embedding rows, and stops at `end_ids`."""
    if tokenizer.required_vocab_size > size:
        raise ForgeError(
            f"The tokenizer has {tokenizer.vocab_size:,} ids and the model {size:,}. Export with `--to hf`."
        )
    definition = json.loads(tokenizer.backend.to_str())
    bpe = definition["model"]
    if bpe["type"] != "BPE":
        raise _ids_differ_error(f"is a {bpe['type']} model, not a BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if bpe.get(option):
            raise _ids_differ_error(f"sets {option}")
    tokens = [tokenizer.backend.id_to_token(number) for number in range(size)]
    types = [TokenType.UNUSED if token is None else TokenType.NORMAL for token in tokens]
    for added in definition["added_tokens"]:
        if added["id"] < size:
            if flag := next((flag for flag in ("lstrip", "rstrip", "single_word") if added[flag]), None):
                raise _ids_differ_error(f"sets {flag} on {added['content']}, which a GGUF cannot record")
            types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    names = [token or f"<|unused_{number}|>" for number, token in enumerate(tokens)]

    normalizers = _steps(definition["normalizer"], "normalizers")
    splitters = _steps(definition["pre_tokenizer"], "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in splitters):
        _add_byte_level(writer, bpe, normalizers, splitters)
    else:
        writer.add_add_space_prefix(_adds_space(tokenizer, definition, normalizers, splitters))
        types = _add_sentencepiece(writer, tokenizer, bpe, names, types)
    writer.add_token_list(names)
    writer.add_token_types(types)
    _add_begin_and_ends(writer, tokenizer, [token for token in end_ids if 0 <= token < size], names)
    template = tokenizer.config.get("chat_template")
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _add_byte_level(
    writer: gguf.GGUFWriter, bpe: Step, normalizers: list[Step], splitters: list[Step]
) -> None:
    ours = (splitters, bool(bpe.get("ignore_merges")))
    name = next((name for name, known in _SPLITTERS.items() if known == ours), None)
    if name is None:
        raise _ids_differ_error("does not split text as GPT-2's, SmolLM's, Llama 3's or Qwen's does")
    if name == "qwen2" and normalizers == [{"type": "NFC"}]:
        logger.warning(
            "llama.cpp does not normalise text as this tokenizer does. Give it text in Unicode NFC."
        )
    elif normalizers:
        raise _ids_differ_error(f"normalises text ({normalizers[0]['type']})")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])


def _add_sentencepiece(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, bpe: Step, tokens: list[str], types: list[TokenType]
) -> list[TokenType]:
    """Write a score for each token in place of the merges. Returns `types` with the byte tokens marked.

    llama.cpp joins the two neighbours that spell the token with the highest score. That is the order of our
    merges, unless two pieces that we leave apart spell a token.
    """
    if not bpe.get("byte_fallback") or not set(tokens) >= _BYTE_TOKENS or bpe.get("ignore_merges"):
        raise _ids_differ_error(
            "is neither a byte-level BPE nor a SentencePiece BPE with all 256 byte tokens"
        )
    types = [
        TokenType.BYTE if token in _BYTE_TOKENS else kind for token, kind in zip(tokens, types, strict=True)
    ]
    model = tokenizer.backend.model
    for token, kind in zip(tokens, types, strict=True):
        if kind == TokenType.NORMAL and len(model.tokenize(token)) == 2:
            raise _ids_differ_error(f"has no merge that completes its token {token!r}")
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(bpe["merges"]):
        ranks.setdefault(left + right, rank)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(bpe["merges"]))) for token in tokens])
    if (unknown := bpe.get("unk_token") or tokenizer.config.get("unk_token")) in tokens:
        writer.add_unk_token_id(tokens.index(unknown))
        types[tokens.index(unknown)] = TokenType.UNKNOWN
    return types


def _adds_space(
    tokenizer: Tokenizer, definition: Step, normalizers: list[Step], splitters: list[Step]
) -> bool:
    """Return whether llama.cpp should put a space before a text, and so also after each added token."""
    if not splitters and normalizers in ([_REPLACE_SPACES], [_PREPEND_SPACE, _REPLACE_SPACES]):
        if any(added["normalized"] and not added["special"] for added in definition["added_tokens"]):
            raise _ids_differ_error("normalises its added tokens")
        return _PREPEND_SPACE in normalizers
    step = splitters[0] if len(splitters) == 1 and not normalizers else {}
    if step.get("type") != "Metaspace" or step["replacement"] != SPACE:
        raise _ids_differ_error("does not prepare text as a byte-level BPE or SentencePiece does")
    if step["split"] and any(SPACE in token[1:] for token in definition["model"]["vocab"]):
        raise _ids_differ_error("splits text at spaces, which some of its tokens span")
    if step["prepend_scheme"] == "never":
        return False
    # Metaspace adds no second space, and with the scheme "first" none after an added token. llama.cpp can match
    # that on plain text or on a chat, not on both.
    if step["prepend_scheme"] == "first" and _chat_begins_with_added_token(tokenizer):
        logger.warning(
            "In llama.cpp, chats get this model's ids. Begin a plain prompt with a space to get them too."
        )
        return False
    logger.warning(
        "llama.cpp always adds a space before a text and after a special token. This tokenizer does not, so ids "
        "can differ there. Text that begins with no space and holds no special token gets the same ids."
    )
    return True


def _chat_begins_with_added_token(tokenizer: Tokenizer) -> bool:
    layout = Layout(tokenizer)
    with suppress(ForgeError):  # the template may refuse a plain exchange
        return layout.templated and layout.prompt("a")[0][0] in tokenizer.backend.get_added_tokens_decoder()
    return False


def _add_begin_and_ends(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, end_ids: Sequence[int], tokens: Sequence[str]
) -> None:
    named = tokenizer.config.get("bos_token")  # a chat template may write it, even if plain text has none
    begin, *more = tokenizer.begin_ids or [tokens.index(named) if named in tokens else tokenizer.eos_id]
    if more:
        raise ForgeError(
            "This tokenizer begins a text with several tokens, and a GGUF holds one. Export to hf."
        )
    writer.add_bos_token_id(begin)
    writer.add_add_bos_token(bool(tokenizer.begin_ids))
    writer.add_eos_token_id(tokenizer.eos_id)
    others = [token for token in dict.fromkeys(end_ids) if token != tokenizer.eos_id]
    others.sort(key=lambda token: tokens[token] in _KNOWN_ENDS)
    if lost := [tokens[token] for token in others[2:] if tokens[token] not in _KNOWN_ENDS]:
        raise ForgeError(
            f"A GGUF holds three end tokens, so llama.cpp would not stop at {lost[0]}. "
            "List fewer in the model's generation_config.json, or export with `--to hf`."
        )
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)


def _steps(step: Step | None, key: str) -> list[Step]:
    """Return a normalizer or pre-tokenizer as a flat list, without the option that changes only offsets."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for child in step[key] for inner in _steps(child, key)]
    return [{name: value for name, value in step.items() if name != "trim_offsets"}]


def _ids_differ_error(reason: str) -> ForgeError:
    return ForgeError(f"This tokenizer {reason}, so llama.cpp would give other ids. Export with `--to hf`.")
