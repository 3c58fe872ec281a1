import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from forge_lab import ForgeError
from forge_lab.data.tokenizer import RESERVED, Tokenizer

TEXT = "def größe(x):\n\treturn x + 1  # 数 🙂\n"


@given(st.lists(st.text() | st.sampled_from(RESERVED)).map("".join))
def test_any_text_comes_back_and_stays_text(shards, text):
    ids = shards.tokenizer.encode(text)
    assert shards.tokenizer.decode(ids) == text
    assert all(token >= len(RESERVED) for token in ids)
    assert shards.tokenizer.encode_batch([text]) == [ids]


@given(st.text(), st.integers(0, 20))
def test_bytes_are_counted_exactly_wherever_the_ids_are_cut(shards, text, cut):
    tokenizer = shards.tokenizer
    ids = [*tokenizer.encode(text), tokenizer.eos_id]
    assert tokenizer.count_bytes(ids[:cut]) + tokenizer.count_bytes(ids[cut:]) == len(text.encode())


def test_transformers_loads_ours(shards):
    theirs = AutoTokenizer.from_pretrained(shards.path)
    assert theirs(TEXT).input_ids == shards.tokenizer.encode(TEXT)
    assert theirs.convert_tokens_to_ids(list(RESERVED)) == list(range(len(RESERVED)))
    assert (theirs.eos_token_id, theirs.pad_token_id, theirs.mask_token_id) == (0, 1, 2)


def test_a_worker_gets_the_same_tokenizer(shards):
    copy = pickle.loads(pickle.dumps(shards.tokenizer))
    assert copy.encode("<|pad|>") == shards.tokenizer.encode("<|pad|>")


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
    ],
)
def test_a_published_tokenizer_gives_its_own_ids_and_keeps_its_hash(hub, name, tmp_path):
    folder = hub(name)
    ours, theirs = Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    long = TEXT * 100  # past the length at which some of them truncate
    assert ours.encode(long) == theirs(long, add_special_tokens=False).input_ids
    assert ours.vocab_size == len(theirs)
    assert ours.eos_id in (theirs.eos_token_id, theirs.sep_token_id)
    ours.save_pretrained(tmp_path)
    again = Tokenizer.from_pretrained(tmp_path)
    assert (again.sha256, again.eos_id) == (ours.sha256, ours.eos_id)


def test_a_prompt_gets_the_begin_token_only_where_the_tokenizer_wants_one(shards, hub):
    roberta = Tokenizer.from_pretrained(hub("FacebookAI/roberta-base"))
    assert roberta.decode(roberta.encode_prompt("a b")) == "<s>a b"
    assert shards.tokenizer.encode_prompt("a b") == shards.tokenizer.encode("a b")


def test_a_bare_definition_is_enough(shards, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((shards.path / "tokenizer.json").read_bytes())
    assert Tokenizer.from_pretrained(tmp_path).encode(TEXT) == shards.tokenizer.encode(TEXT)


def test_what_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(ForgeError, match="Cannot load the tokenizer"):
            Tokenizer.from_pretrained(path)


def test_training_never_sees_a_word_of_more_than_256_letters():
    assert max(map(len, Tokenizer.train(["a" * 5000], 300).backend.get_vocab())) == 256


def test_new_special_tokens_get_the_next_ids(shards):
    before = shards.tokenizer
    after = before.with_special_tokens(["<|pad|>", "<new>"])
    assert after.backend.get_vocab() == before.backend.get_vocab() | {"<new>": before.vocab_size}
    assert after.encode("<new>") == before.encode("<new>")
