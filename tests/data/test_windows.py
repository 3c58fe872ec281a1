import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge_lab import ForgeError
from forge_lab.data.examples import shuffled
from forge_lab.data.windows import next_token_data
from forge_lab.recipes.convert import convert
from forge_lab.settings import ConvertSettings


@given(st.integers(1, 300), st.integers(0, 5), st.integers(0, 2**40))
def test_every_epoch_is_a_permutation(size, epoch, seed):
    assert sorted(shuffled(epoch * size + i, size, seed) for i in range(size)) == list(range(size))


def test_seeds_and_epochs_give_unrelated_orders():
    orders = [
        [shuffled(start + i, 1000, seed) for i in range(1000)] for start, seed in ((0, 0), (1000, 0), (0, 1))
    ]
    assert np.abs(np.corrcoef([range(1000), *orders]) - np.eye(4)).max() < 0.15


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_epoch_holds_each_window_of_its_split_once(shards, split):
    assert len(shards.paths["train"]) > 1  # so that windows cross from one file into the next
    stream = np.concatenate([row.input_ids for row in shards.rows(split)]).tolist()
    windows = getattr(next_token_data(shards, 50, seed=3), split)
    expected = [(stream[i : i + 50], stream[i + 1 : i + 51]) for i in range(0, len(stream) - 50, 50)]
    found = [(windows[i].input_ids.tolist(), windows[i].targets.tolist()) for i in range(len(windows))]
    assert found != expected
    assert sorted(found) == sorted(expected)


def test_a_single_document_is_validated_on_its_end(shards, tmp_path):
    (tmp_path / "book.txt").write_text("§" * 960 + "¶" * 40)
    book = convert([tmp_path / "book.txt"], tmp_path / "out", ConvertSettings(tokenizer=shards.path))
    data = next_token_data(book, 128, seed=0)
    assert not any("¶" in book.tokenizer.decode(data.train[i].targets) for i in range(len(data.train)))
    assert "¶" in book.tokenizer.decode(data.val[0].targets)


def test_a_corpus_shorter_than_one_context_is_refused(shards):
    with pytest.raises(ForgeError, match="Convert more text, or set a shorter context"):
        next_token_data(shards, shards.count_tokens("train"), seed=0)
