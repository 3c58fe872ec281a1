import collections
import itertools
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import LlamaTokenizer, Qwen2Tokenizer

from forge_lab import ForgeError
from forge_lab.data.conversion import encoding
from forge_lab.data.fim import FimTransform, Sentinels, fim_windows
from forge_lab.data.shards import Shards
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.data.windows import next_token_data
from forge_lab.recipes.convert import convert
from forge_lab.settings import ConvertSettings, FimSettings, ReadSettings
from forge_lab.training.loop import step_batches

from support import write_jsonl

WORDS = [
    "def",
    " return",
    "'s",
    "'ll",
    "  ",
    "\n",
    "\r\n",
    "\n    ",
    "\t",
    " ",
    "1234",
    ");",
    "数据",
    "🙂",
    "é",
    "\u00a0",
]
WORDS += ["\u2028", "\x1c", "<|fim_middle|>", "<fim_suffix>", "<|endoftext|>", "</s>", "\ufffd"]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=40).map("".join)
PLACES = st.tuples(*[st.floats(0, 1, exclude_max=True)] * 2)
STARCODER = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"]
QWEN = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"]
CODELLAMA = ["▁<PRE>", "▁<MID>", "▁<SUF>"]


def with_tokens(backend, tokens, eos, special=True):
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.add_tokens([tokenizers.AddedToken(token, special=special, normalized=False) for token in tokens])
    return Tokenizer(backend.to_str(), {"eos_token": eos})


@pytest.fixture(scope="module")
def kinds(shards, hub):
    """Ours, GPT-2's with StarCoder's digits and sentinels, and small ones on transformers' Qwen and Llama."""
    code = list(Corpus(["stdlib"], ReadSettings(max_documents=8)))
    qwen = Qwen2Tokenizer().train_new_from_iterator(code, 900, show_progress=False).backend_tokenizer
    llama = LlamaTokenizer().train_new_from_iterator(code, 900, show_progress=False).backend_tokenizer
    definition = json.loads(llama.to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    definition["model"]["byte_fallback"] = True
    gpt2 = Tokenizer.from_pretrained(hub("openai-community/gpt2")).backend
    gpt2.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Digits(True), gpt2.pre_tokenizer]
    )
    made = {
        "ours": shards.tokenizer,
        "starcoder": with_tokens(gpt2, STARCODER, "<|endoftext|>"),
        "qwen": with_tokens(qwen, QWEN, "<|endoftext|>", special=False),
        "codellama": with_tokens(tokenizers.Tokenizer.from_str(json.dumps(definition)), CODELLAMA, "</s>"),
    }
    return {name: (tokenizer, FimTransform(tokenizer, FimSettings())) for name, tokenizer in made.items()}


def transformed(transform, ids, seed=0, length=None, start=0, **settings):
    transform.settings = FimSettings(**settings)
    segments = transform.apply(np.array(ids, int), seed, start=start, length=length)
    return [token for segment in segments for token in segment.ids]


def undone(ids, tokenizer, marks, ends):
    """Parse ids into each piece's text, end token and order. Fail on a malformed piece."""
    pieces, piece = [], []
    for token in [*ids, None]:
        if token is not None and token not in ends:
            piece.append(token)
            continue
        order, found = None, [t for t in piece if t in marks[:3]]
        if found:
            assert found == [marks.prefix, marks.suffix, marks.middle] and token is not None
            pre, suf, mid = (piece.index(t) for t in found)
            order = "spm" if suf == pre + 1 else "psm"
            parts = [piece[:pre], piece[pre + 1 : suf], piece[mid + 1 :], piece[suf + 1 : mid]]
            assert any(parts[1:])
        text = "".join(map(tokenizer.decode_piece, parts if found else [piece]))
        pieces.append((text, token, order))
        piece = []
    return pieces


@pytest.mark.parametrize("kind", ["ours", "starcoder", "qwen", "codellama"])
@given(st.lists(TEXTS, max_size=4), st.integers(), st.sampled_from([0, 0.5, 1]))
def test_undoing_gives_back_the_exact_text(kinds, kind, texts, seed, rate):
    tokenizer, transform = kinds[kind]
    marks, encoded = transform.sentinels, [tokenizer.encode(text) for text in texts]
    ids = [token for document in encoded for token in (*document, marks.eod)]
    result = transformed(transform, ids, seed, fim_rate=rate)
    pieces = undone(result, tokenizer, marks, {marks.eod})[:-1]
    assert [text for text, _, _ in pieces] == [tokenizer.decode_piece(document) for document in encoded]
    if kind == "ours":
        assert [text for text, _, _ in pieces] == texts
    if rate == 0:
        assert result == ids
    if rate == 1:
        assert [order is not None for _, _, order in pieces] == [bool(document) for document in encoded]


@pytest.mark.parametrize("kind", ["ours", "starcoder", "qwen", "codellama"])
@given(TEXTS, PLACES, st.integers(0, 5), st.integers(0, 5))
def test_each_part_has_the_ids_that_it_would_have_alone(kinds, kind, whole, places, left, right):
    tokenizer, transform = kinds[kind]
    assert transform.cutter.fast == (kind != "codellama")
    ids = tokenizer.encode(whole)
    ids = ids[left : max(len(ids) - right, 0)]  # a window may begin and end in the middle of a word
    text, parts = tokenizer.decode_piece(ids), transform.cutter.cut(np.array(ids, int), places)
    if parts is None:
        assert "\ufffd" in text and left + right
        return
    first, second = sorted(int(place * (len(text) + 1)) for place in places)
    assert parts == [
        tokenizer.encode_piece(part) for part in (text[:first], text[first:second], text[second:])
    ]


@pytest.mark.parametrize("kind", ["ours", "starcoder", "qwen"])
def test_on_real_code_the_fast_way_gives_the_same_and_encodes_little(kinds, kind, monkeypatch):
    tokenizer, transform = kinds[kind]
    text = "".join(Corpus(["stdlib"], ReadSettings(max_documents=4)))
    ids, rng, encode, seen = (
        np.array(tokenizer.encode(text)),
        np.random.default_rng(0),
        tokenizer.encode_piece,
        [],
    )
    monkeypatch.setattr(tokenizer, "encode_piece", lambda part: seen.append(part) or encode(part))
    total = 0
    for start in rng.integers(0, len(ids) - 500, 200):
        parts = transform.cutter.cut(ids[start : start + 500], rng.random(2))
        assert parts == [encode(tokenizer.decode(part)) for part in parts]
        total += len(tokenizer.decode(ids[start : start + 500]))
    assert sum(map(len, seen)) < 0.15 * total


@pytest.mark.parametrize("kind", ["ours", "starcoder", "qwen", "codellama"])
def test_the_word_cache_gives_the_tokenizers_ids(kinds, kind, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CACHED", 500)
    tokenizer = kinds[kind][0]
    cache = encoding.WordCache(tokenizer)
    assert cache.usable == (kind != "codellama")

    @given(st.lists(TEXTS | st.text("ab1 '\n._é\u0301s"), max_size=4))
    @example(list(Corpus(["stdlib"], ReadSettings(max_documents=15))))
    def check(texts):
        assert [ids.tolist() for ids in cache.encode_batch(texts)] == tokenizer.encode_batch(texts)

    check()


@pytest.mark.parametrize("kind", ["ours", "codellama"])
@given(st.lists(TEXTS, min_size=1, max_size=4), st.integers(), st.integers(0, 9), st.integers(1, 70))
def test_a_window_has_its_length_and_only_whole_pieces(kinds, kind, texts, seed, start, length):
    tokenizer, transform = kinds[kind]
    marks = transform.sentinels
    ids = [token for text in texts for token in (*tokenizer.encode(text), marks.eod)]
    transform.settings = FimSettings(fim_rate=1)
    segments = transform.apply(np.array(ids), seed, start=start, length=length)
    assert sum(len(segment.ids) for segment in segments) == length
    undone(
        [token for role, part in segments if role != "pad" for token in part], tokenizer, marks, {marks.eod}
    )
    for role, part in segments:
        if role in ("prefix", "middle", "suffix"):
            assert tokenizer.decode_piece(part) in tokenizer.decode_piece(ids)


def test_the_rates_hold_and_the_cuts_are_uniform_over_characters(kinds):
    tokenizer, transform = kinds["ours"]
    transform.settings = FimSettings(fim_rate=0.7, fim_spm_rate=0.2)
    ids, cuts, spm = np.array([*tokenizer.encode("self数"), 0]), collections.Counter(), 0
    for seed in range(6000):
        segments = transform.apply(ids, seed)
        if len(segments) > 1:
            sizes = collections.Counter({role: len(tokenizer.decode(part)) for role, part in segments})
            cuts.update([sizes["prefix"], sizes["prefix"] + sizes["middle"]])
            roles = [segment.role for segment in segments]
            spm += "prefix" in roles and roles[1] != "prefix"
    chosen = cuts.total() / 2
    assert chosen / 6000 == pytest.approx(0.7, abs=0.02)
    assert spm / (chosen * 25 / 36) == pytest.approx(0.2, abs=0.03)  # the order shows only with a prefix
    assert [cuts[place] / cuts.total() for place in range(6)] == pytest.approx([1 / 6] * 6, abs=0.015)


def test_a_repository_is_chosen_whole_and_then_file_by_file(shards):
    tokenizer, separator = shards.tokenizer, 6
    transform = FimTransform(tokenizer, FimSettings(fim_split_sample="<|file_sep|>"))
    file, chosen = (
        tokenizer.encode("import os"),
        {"fim_split_sample": "<|file_sep|>", "fim_fragment_rate": 0.8},
    )
    ids = [0, separator, separator, *[*file, separator] * 9, *file, 0, 0]
    counts = []
    for seed in range(1500):
        pieces = undone(
            transformed(transform, ids, seed, **chosen), tokenizer, transform.sentinels, {0, separator}
        )
        assert [end for _, end, _ in pieces[:-1]] == [token for token in ids if token in (0, separator)]
        assert [text for text, _, _ in pieces if text] == ["import os"] * 10
        counts.append(sum(order is not None for _, _, order in pieces))
    assert np.mean([count > 0 for count in counts]) == pytest.approx(0.5, abs=0.04)
    assert np.mean([count for count in counts if count]) == pytest.approx(8, abs=0.2)
    assert transformed(transform, [*file, 0], fim_rate=1, **chosen | {"fim_fragment_rate": 0})[0] == 3


def test_no_prefix_spares_a_document_also_where_a_window_begins_inside_it(shards, tmp_path):
    records = [
        {"text": f"{head} {number} " + f"{letter} " * 200}
        for number in range(4)
        for head, letter in (("#keep", "k"), ("cut", "z"))
    ]
    made = convert(
        [write_jsonl(tmp_path / "a.jsonl", records)], tmp_path / "out", ConvertSettings(tokenizer=shards.path)
    )
    windows = fim_windows(made, 64, 0, FimSettings(fim_rate=1, fim_no_prefix="#keep"))
    moved = "".join(
        made.tokenizer.decode(ids)
        for i in range(len(windows))
        for role, ids in windows.segments(i)
        if role != "plain"
    )
    assert "z z" in moved and "k k" not in moved


def test_a_begin_token_stays_in_front(kinds):
    tokenizer, transform = kinds["codellama"]
    ids = [tokenizer.backend.token_to_id("<s>"), *tokenizer.encode("x = 1"), tokenizer.eos_id]
    assert transformed(transform, ids, fim_rate=1)[:2] == [ids[0], transform.sentinels.prefix]


@pytest.mark.parametrize("flat", [False, True])
def test_padding_is_never_a_target_and_an_epoch_loses_no_text(shards, tmp_path, flat):
    names = [f"w{number}x" for number in range(3000)]
    records = [{"text": " ".join(names[start : start + 30])} for start in range(0, 3000, 30)]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    made = convert([source], tmp_path / "out", ConvertSettings(tokenizer=shards.path))
    if flat:  # the same ids, with nothing but their end tokens to show where documents end
        for split in ("train", "val"):
            shutil.copy(made.path / f"{split}_00000.bin", tmp_path / f"{split}.bin")
    windows = fim_windows(
        Shards(tmp_path, made.tokenizer) if flat else made, 1024, 0, FimSettings(fim_rate=1)
    )
    seen, padded = "", 0
    for index in range(len(windows)):
        input_ids, targets, _ = windows[index]
        assert len(input_ids) == len(targets) == 1024 and 1 not in targets
        padded += (targets == -100).sum()
        ids = [token for role, part in windows.segments(index) if role != "pad" for token in part]
        seen += "|".join(text for text, _, _ in undone(ids, made.tokenizer, windows.transform.sentinels, {0}))
    assert 0 < padded < 0.002 * 1024 * len(windows)
    expected = " ".join(made.tokenizer.decode(row.input_ids[:-1]) for row in made.rows("train")).split()[
        :-300
    ]  # less the last, partial window
    assert [word for word in expected if word not in seen] == []


def test_an_index_gives_the_same_sample_under_any_number_of_workers(shards):
    def first_steps(workers, size):
        examples = next_token_data(shards, 64, 5, FimSettings()).train
        batches = step_batches(examples, size, range(24 // size), num_workers=workers, pin_memory=False)
        return torch.cat([batch.tensors["input_ids"] for batch in batches])

    samples = [first_steps(*way) for way in ((0, 24), (1, 2), (2, 3))]
    assert all(torch.equal(one, other) for one, other in itertools.pairwise(samples))
    assert 4 < (samples[0] == 3).any(1).sum() < 20


@pytest.mark.parametrize(
    ("kind", "names"), [("starcoder", STARCODER), ("qwen", QWEN), ("codellama", CODELLAMA)]
)
def test_the_usual_spellings_are_recognised(kinds, kind, names):
    tokenizer, transform = kinds[kind]
    assert [tokenizer.backend.id_to_token(token) for token in transform.sentinels][: len(names)] == names


def test_missing_and_duplicate_sentinels_are_named(hub, shards):
    plain = Tokenizer.from_pretrained(hub("openai-community/gpt2"))
    with pytest.raises(ForgeError, match=r"sentinels for middle \(<fim_middle>\)\. "):
        Sentinels.find(with_tokens(plain.backend, STARCODER[::2], "<|endoftext|>"))
    twice = FimSettings(fim_extra_tokens="middle=<|mask|>, suffix=<|mask|>")
    with pytest.raises(ForgeError, match="middle and suffix are both"):
        FimTransform(shards.tokenizer, twice)
    assert (
        FimTransform(
            shards.tokenizer, FimSettings(fim_extra_tokens='{"middle": "<|mask|>"}')
        ).sentinels.middle
        == 2
    )
