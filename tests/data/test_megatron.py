import pickle

import numpy as np
import pytest

from forge_lab import ForgeError
from forge_lab.data.megatron import MegatronPair, token_type, write_pair

DOCUMENTS = [[5, 6, 7, 0], [65000, 9, 0], [1, 2, 3, 4, 5, 0]]


@pytest.fixture
def index(tmp_path):
    write_pair(tmp_path / "a.idx", [np.array(document) for document in DOCUMENTS], token_type(65_001))
    return tmp_path / "a.idx"


def test_we_read_and_write_what_megatron_core_does(fixtures, index):
    theirs = fixtures / "megatron" / "code_text_document.idx"
    pair = MegatronPair(theirs)
    assert [pair[i].tolist() for i in range(len(pair))] == DOCUMENTS
    for suffix in (".idx", ".bin"):
        assert index.with_suffix(suffix).read_bytes() == theirs.with_suffix(suffix).read_bytes()


def test_a_large_vocabulary_keeps_its_ids(tmp_path):
    write_pair(tmp_path / "a.idx", [np.array([151_000, 3])], token_type(151_936))
    assert MegatronPair(tmp_path / "a.idx")[0].tolist() == [151_000, 3]


def test_tokens_are_mapped_also_in_a_spawned_worker(index):
    assert isinstance(pickle.loads(pickle.dumps(MegatronPair(index))).tokens, np.memmap)


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_every_truncation_is_refused(index, suffix):
    path = index.with_suffix(suffix)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ForgeError, match=f"a{suffix} is damaged"):
            MegatronPair(index)
