import io
import json
import pickle
import random
import struct
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_lab import ForgeError
from forge_lab.data.formats.token_file import TokenFile
from forge_lab.data.shards import Shards
from forge_lab.data.windows import next_token_data
from forge_lab.recipes.convert import convert
from forge_lab.settings import ConvertSettings

from support import rows_of, write_jsonl

IDS, LABELS = np.array([[1, 2, 3], [4, 5, 0]]), np.array([[-100, 2, 3], [-100, 5, -100]])
ROWS = [([1, 2, 3], [-100, 2, 3]), ([4, 5], [-100, 5])]
DOCUMENTS = [[5, 6, 7, 0], [65000, 9, 0], [1, 2, 3, 4, 5, 0]]


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("megatron.core.datasets.indexed_dataset", exc_type=ModuleNotFoundError)


def save_pt(path, rows=ROWS):
    torch.save(
        {name: [torch.tensor(row[i]) for row in rows] for i, name in enumerate(("input_ids", "labels"))}, path
    )
    return path


def save_npy(path, ids=IDS, labels=LABELS):
    np.save(f"{path}.ids.npy", ids)
    np.save(f"{path}.lbl.npy", labels)
    return path.with_name(f"{path.name}.ids.npy")


def saved(path, content):
    path.write_bytes(content)
    return path


def ndlist_bytes(version=3, names=("input_ids", "labels"), dtype="<i8", arrays=(IDS, LABELS)):
    def text(word):
        return struct.pack(">H", len(word)) + word.encode()

    content = struct.pack(">i", len(arrays))
    for name, array in zip(names, arrays, strict=True):
        data = array.astype(dtype).tobytes()
        content += text("NDAR") + struct.pack(">i", version)
        content += (b"\1" + text(name) if name else b"\0") if version > 1 else b""
        content += (
            text("DENSE")
            + text(f"INT{8 * int(dtype[2])}")
            + struct.pack(">iqqiHH", 2, *array.shape, 2, 63, 63)
        )
        content += (dtype[:1].encode() if version > 2 else b"") + struct.pack(">i", len(data)) + data
    return content


def npz_bytes(*unnamed, **named):
    np.savez_compressed(buffer := io.BytesIO(), *unnamed, **named)
    return buffer.getvalue()


def llmc_bytes(ids):
    return struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0") + np.array(ids, "<u2").tobytes()


LABELLED = {
    "pt": lambda folder: save_pt(folder / "a_0.pt"),
    "npy": lambda folder: save_npy(folder / "a_0.pt"),
    "npy in Fortran order": lambda folder: save_npy(
        folder / "a", np.asfortranarray(IDS), LABELS.astype(">i4")
    ),
    "ndlist 1": lambda folder: saved(folder / "a.ndlist", ndlist_bytes(1)),
    "ndlist 2": lambda folder: saved(folder / "a.ndlist", ndlist_bytes(2, ("", ""))),
    "ndlist 3": lambda folder: saved(
        folder / "a", ndlist_bytes(3, ("labels", "input_ids"), ">i4", (LABELS, IDS))
    ),
    "npz": lambda folder: saved(folder / "a.ndlist", npz_bytes(IDS, LABELS)),
    "safetensors": lambda folder: saved(
        folder / "a.ndlist", safetensors.numpy.save({"input_ids": IDS, "labels": LABELS})
    ),
    "ours": lambda folder: convert([save_pt(folder / "a.pt")], folder / "out").path / "train_00000.idx",
}


@pytest.mark.parametrize("name", LABELLED)
def test_each_labelled_format_is_read(tmp_path, name):
    assert rows_of(Shards(LABELLED[name](tmp_path))) == ROWS


@pytest.mark.parametrize("name", ["slimorca_data_0.ndlist", "same_rows.npz", "same_rows.safetensors"])
def test_we_read_djls_files_and_write_its_bytes(fixtures, cli, tmp_path, name):
    disguised = saved(tmp_path / "shard.ndlist", (fixtures / "djl" / name).read_bytes())
    report = json.loads(cli("inspect", disguised, "--json"))
    assert [(row["input_ids"], row["labels"]) for row in report["rows"]] == ROWS
    assert (report["documents"], report["tokens"]) == (2, 5)
    cli("convert", disguised, "--out", tmp_path / "ours")
    cli(
        "convert",
        tmp_path / "ours",
        "--out",
        tmp_path / "out",
        "--to",
        "ndlist",
        "--shard_name",
        "slimorca_data",
    )
    ours, theirs = (folder / "slimorca_data_0.ndlist" for folder in (tmp_path / "out", fixtures / "djl"))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("ending", ["", ".bin", ".idx"])
def test_we_read_and_write_megatrons_fixture(fixtures, tmp_path, ending):
    theirs = fixtures / "megatron" / "code_text_document"
    ours = convert([f"{theirs}{ending}"], tmp_path / "out")
    assert rows_of(ours) == [(ids, ids) for ids in DOCUMENTS]
    for suffix in (".idx", ".bin"):
        assert (ours.path / f"train_00000{suffix}").read_bytes() == theirs.with_suffix(suffix).read_bytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_megatron_cores_documents_of_several_sequences(megatron, tmp_path, dtype):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "a.bin"), dtype, multimodal=dtype is np.int8)
    for document in ([[1, 2], [3]], [[127]], [[4], [5], [6, 0]]):
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(str(tmp_path / "a.idx"))
    assert [ids for ids, _ in rows_of(Shards(tmp_path))] == [[1, 2, 3], [127], [4, 5, 6, 0]]


def test_megatron_core_opens_our_shards(megatron, shards, tmp_path):
    wide = convert([save_pt(tmp_path / "a.pt", [([151_000, 3], [-100, 3])])], tmp_path / "wide")
    for ours in (shards, wide):
        opened = [megatron.IndexedDataset(str(path.with_suffix(""))) for path in ours.paths["train"]]
        assert [part[i].tolist() for part in opened for i in range(len(part))] == [
            i for i, _ in rows_of(ours, "train")
        ]
    labels = megatron.IndexedDataset(
        str(wide.path / "train_00000.labels")
    )  # keep it alive: its rows are views of its memory map
    assert labels[0].tolist() == [-100, 3]


TOKENS = st.tuples(st.sampled_from([0, 1, 65_535, 2**31 - 1]) | st.integers(0, 99), st.booleans())


@given(
    st.lists(st.lists(TOKENS, min_size=1, max_size=9).filter(lambda row: row[-1] != (0, False)), min_size=1),
    st.permutations(["shards", "npy", "ndlist"]),
)
@settings(max_examples=25)
def test_every_round_trip_keeps_each_id_and_label(tmp_path_factory, drawn, route):
    folder = tmp_path_factory.mktemp("trip")
    rows = [
        ([token for token, _ in row], [token if trained else -100 for token, trained in row]) for row in drawn
    ]
    source = save_pt(folder / "a.pt", rows)
    for to in route:
        source = convert([source], folder / to, ConvertSettings(to=to, shard_tokens=20)).path
        assert rows_of(Shards(source)) == rows
        (source / "manifest.json").unlink()  # so that they are read as another tool's shards


def test_text_keeps_its_split_and_tokenizer_through_matrices(shards, tmp_path):
    npy = convert([shards.path], tmp_path / "npy", ConvertSettings(to="npy"))
    back = convert([npy.path], tmp_path / "back")
    assert all(rows_of(back, split) == rows_of(shards, split) for split in ("train", "val"))
    assert back.tokenizer.sha256 == shards.tokenizer.sha256
    assert not npy.labelled and not back.labelled
    ids, labels = (np.load(npy.path / f"val_0.pt.{kind}.npy") for kind in ("ids", "lbl"))
    assert ids.dtype == labels.dtype == np.int64 and (labels != -100).sum() == shards.count_tokens("val")


def test_only_a_trailing_run_is_padding_and_a_lookalike_is_counted(tmp_path):
    ids, labels = np.array([[0, 7, 0, 0], [0, 0, 0, 0]]), np.array([[-100, 7, 0, -100], [-100] * 4])
    assert rows_of(Shards(save_npy(tmp_path / "a", ids, labels))) == [([0, 7, 0], [-100, 7, 0]), ([], [])]
    source = save_pt(tmp_path / "b.pt", [([7, 0, 0], [7, -100, -100])])
    assert list(
        convert([source], tmp_path / "out", ConvertSettings(to="npy")).manifest["origin"]["notes"].values()
    ) == [2]


def test_shards_go_by_number_and_count_once(tmp_path):
    (source := tmp_path / "source").mkdir()
    for number in (10, 9, 100):
        save_pt(source / f"slimorca_data_{number}.pt", [([number], [number])])
    save_npy(source / "slimorca_data_10.pt", np.array([[10]]), np.array([[10]]))
    (source / "notes.txt").write_text("not a shard")
    assert [ids for ids, _ in rows_of(Shards(source))] == [[9], [10], [100]]
    assert rows_of(convert(sorted(source.glob("slim*")), tmp_path / "out")) == rows_of(Shards(source))


def lay_out(folder, names):
    for number, name in enumerate(names, 4):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("model_1000.pt"):
            torch.save({"weight": torch.zeros(3)}, path)
        elif name.endswith(".pt"):
            save_pt(path, [([number], [number])])
        elif name.endswith(".npy"):
            np.save(path, np.array([number]))
        elif name.endswith(".c"):
            saved(path, b"int main() {}")
        else:
            saved(path, bytes([number, 0]) if name.endswith(".bin") else b'{"text": "a"}')
    return folder


@pytest.mark.parametrize(
    "stray", ["test.bin", "firmware_v2.bin", "train_labels.npy", "model_1000.pt", "data/train.bin"]
)
def test_a_stray_binary_does_not_turn_text_into_shards(tmp_path, stray):
    made = convert([lay_out(tmp_path / "source", ["main.c", stray])], tmp_path / "out")
    assert made.manifest["origin"]["formats"] == {"text": 1}
    assert list(made.notes.values()) == [1]


@pytest.mark.parametrize(
    ("names", "train", "val", "left_out"),
    [
        ("books.bin code_1.bin wiki.bin README.md", [4, 5, 6], [], []),
        ("train.bin dev.bin meta.pkl prepare.py input.txt", [4], [5], [2]),
        ("train/s_0.pt val/s_0.pt README.md", [4], [5], []),
        ("alpaca.pt model_1000.pt notes.txt", [4], [], [1]),
        ("train.npy train.labels.npy", [4], [], []),
    ],
)
def test_folders_of_shards_as_people_have_them(tmp_path, names, train, val, left_out):
    made = convert([lay_out(tmp_path / "source", names.split())], tmp_path / "out")
    assert [[ids[0] for ids, _ in rows_of(made, split)] for split in ("train", "val")] == [train, val]
    assert list(made.notes.values()) == left_out


def test_files_named_one_by_one_keep_their_split(tmp_path):
    made = convert(sorted(lay_out(tmp_path / "source", ["train.bin", "val.bin"]).iterdir()), tmp_path / "out")
    assert rows_of(made, "val") == [([5], [5])]


def test_masks_and_keys_in_another_case_are_honoured(tmp_path):
    arrays = {"Input_IDs": [[2, 5, 6, 2]], "Labels": [[2, -100, 6, 2]], "attention_mask": [[0, 1, 1, 0]]}
    torch.save({name: torch.tensor(rows) for name, rows in arrays.items()}, tmp_path / "matrix.pt")
    torch.save({name: list(torch.tensor(rows)) for name, rows in arrays.items()}, tmp_path / "lists.pt")
    np.savez(tmp_path / "arrays.npz", **arrays)
    assert rows_of(Shards(tmp_path)) == [([5, 6], [-100, 6])] * 3


def test_tokenised_records_lose_their_masked_padding(tmp_path):
    records = [{"input_ids": [9, 1, 2], "labels": [-100, -100, 2], "attention_mask": [0, 1, 1]}]
    assert rows_of(convert([write_jsonl(tmp_path / "a.jsonl", records)], tmp_path / "out")) == [
        ([1, 2], [-100, 2])
    ]


@pytest.mark.parametrize("encode", [llmc_bytes, lambda ids: np.array(ids, "<u2").tobytes()])
def test_flat_files_train_directly_and_convert_into_documents(shards, tmp_path, cli, encode):
    (flat := tmp_path / "flat").mkdir()
    for split in ("train", "val"):
        saved(flat / f"{split}.bin", encode([token for ids, _ in rows_of(shards, split) for token in ids]))
    saved(flat / "meta.pkl", b"\x80")
    ours, theirs = next_token_data(shards, 32, 0), next_token_data(Shards(flat), 32, 0)
    for one, other in ((ours.train, pickle.loads(pickle.dumps(theirs.train))), (ours.val, theirs.val)):
        assert all(np.array_equal(one[i].targets, other[i].targets) for i in range(50))
    quick = ["--config", "tiny", "--context", 16, "--max_steps", 1, "--val_examples", 4, "--num_workers", 0]
    cli("pretrain", "--run_dir", tmp_path / "run", "--data_dir", flat, "--tokenizer", shards.path, *quick)
    assert rows_of(convert([flat], tmp_path / "out", ConvertSettings(tokenizer=shards.path))) == rows_of(
        shards
    )


def test_labelled_matrices_train_directly_on_their_labels(tmp_path):
    save_npy(tmp_path / "val_0")
    save_npy(tmp_path / "train_0")
    example = next_token_data(Shards(tmp_path), 4, 0).train[0]
    assert (example.input_ids.tolist(), example.targets.tolist()) == ([1, 2, 3, 4], [2, 3, -100, 5])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_a_pt_file_runs_no_code(tmp_path):
    torch.save({"input_ids": [Trap(tmp_path / "sprung")]}, tmp_path / "a.pt")
    with pytest.raises(ForgeError, match="never loaded"):
        Shards(tmp_path / "a.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: save_pt(f / "a.pt", [([1, 2], [1])]), r"a\.pt .* row 0 has 2 input_ids, but 1 labels"),
        (lambda f: save_pt(f / "a.pt", [([1.5], [1])]), "not 1-D integers"),
        (lambda f: save_pt(f / "a.pt", [([2**31], [1])]), "the id 2147483648"),
        (lambda f: save_pt(f / "a.pt", [([1], [-1])]), "the label -1"),
        (lambda f: save_npy(f / "a", labels=LABELS[:1]), r"a\.ids\.npy .* but labels \[1, 3\]"),
        (lambda f: save_npy(f / "a", ids=IDS / 2), "not a matrix of integers"),
        (lambda f: save_npy(f / "a", ids=IDS.astype(object)), "not a matrix of integers"),
        (lambda f: saved(f / "a.lbl.npy", b""), r"a\.ids\.npy is missing"),
        (lambda f: saved(f / "a_document.bin", b"\0\1"), r"a_document\.idx is missing"),
        (lambda f: saved(f / "a.bin", b"\0\1\2"), "not a run of 16-bit ids"),
        (lambda f: saved(f / "a.bin", llmc_bytes([1, 2])[:-2]), "header claims 1,028"),
        (lambda f: saved(f / "a.bin", np.arange(70_000, 70_020, dtype="<u4").tobytes()), "32-bit ids"),
        (lambda f: saved(f / "a.bin", b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda f: saved(f / "a.ndlist", ndlist_bytes(4)), "version 4"),
        (lambda f: saved(f / "a.npz", npz_bytes(weights=IDS)), "no array named input_ids"),
    ],
)
def test_an_inconsistent_shard_is_refused_by_name(tmp_path, make, message):
    with pytest.raises(ForgeError, match=message):
        convert([make(tmp_path)], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_ids_beyond_the_given_vocabulary_are_refused(shards, tmp_path):
    source = save_pt(tmp_path / "a.pt", [([70_000], [1])])
    for chosen in (ConvertSettings(vocab_size=65_000), ConvertSettings(tokenizer=shards.path)):
        with pytest.raises(ForgeError, match="the id 70000, outside the vocabulary"):
            convert([source], tmp_path / "out", chosen)


def test_a_header_that_claims_gigabytes_allocates_nothing(tmp_path):
    np.lib.format.write_array_header_1_0(
        npy := io.BytesIO(), {"descr": "<i8", "fortran_order": False, "shape": (10**5,) * 2}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("input_ids.npy", npy.getvalue())
    saved(tmp_path / "b.npy", npy.getvalue())
    saved(tmp_path / "c.ndlist", ndlist_bytes().replace(b"<\0\0\0\x30", b"<\x7f\xff\xff\xff"))
    saved(tmp_path / "d.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 10**10, 10**10))
    saved(tmp_path / "d.bin", b"")
    torch.save({"input_ids": [torch.zeros(1, dtype=torch.long).expand(10**10)]}, tmp_path / "e.pt")
    torch.load(tmp_path / "e.pt", weights_only=True)  # its first call imports megabytes
    tracemalloc.start()
    try:
        for path in tmp_path.iterdir():
            with pytest.raises(ForgeError, match="claims"):
                Shards(path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", [*LABELLED, "llm.c"])
def test_a_truncated_file_is_refused_and_a_mutated_one_never_crashes(tmp_path, name):
    path = saved(tmp_path / "a.bin", llmc_bytes([1, 2])) if name == "llm.c" else LABELLED[name](tmp_path)
    whole, rng, refused = path.read_bytes(), random.Random(name), 0
    for size in range(4, len(whole), len(whole) // 150 + 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ForgeError):
            Shards(path)
    for _ in range(300):
        mutated = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            mutated[rng.randrange(16 if name == "llm.c" else len(whole))] = rng.choice(
                [0, 0x7F, 0xFF, rng.randrange(256)]
            )
        path.write_bytes(mutated)
        try:
            opened = Shards(path)
            opened.verify()
            assert all(len(ids) == len(labels) <= len(whole) for ids, labels in rows_of(opened))
        except ForgeError:
            refused += 1
    assert refused > 50


def test_ids_without_a_tokenizer_are_scanned_once(tmp_path, monkeypatch):
    scanned, check = [], TokenFile.check
    monkeypatch.setattr(TokenFile, "check", lambda file, size: scanned.append(file) or check(file, size))
    np.save(path := tmp_path / "a.npy", IDS)
    assert convert([path], tmp_path / "out", ConvertSettings(vocab_size=6)).vocab_size == 6
    assert len(scanned) == 1
    np.save(path := tmp_path / "b.npy", -IDS)
    with pytest.raises(ForgeError, match="holds the id -5"):
        Shards(path).verify(up_to=IDS.size)
    Shards(path).verify(up_to=IDS.size - 1)
