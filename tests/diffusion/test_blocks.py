"""Block diffusion: the masks, the loss and training. The judge is transformers' Qwen under an explicit mask."""

import itertools
import json
import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_families import block_logits, roughened, save_family

from forge_lab import ForgeError
from forge_lab.data.diffusion import MaskedExamples, PaddedRows
from forge_lab.data.examples import IGNORE, Example, Row
from forge_lab.models import ModelConfig, Transformer, block_attention
from forge_lab.models.diffusion import to_diffusion
from forge_lab.recipes import pretrain
from forge_lab.recipes.convert import convert
from forge_lab.runs import Run
from forge_lab.settings import ConvertSettings, PretrainSettings
from forge_lab.training import CrossEntropy
from forge_lab.training.loop import make_batch

from support import losses, small_model, write_jsonl

MASK = 2
ROW = np.random.default_rng(0).integers(3, 400, 15)
TEXT = Example(ROW[:-1], ROW[1:])
QUICK = [
    "--objective",
    "diffusion",
    "--batch_size",
    4,
    "--grad_accum",
    1,
    "--log_every",
    1,
    "--device",
    "cpu",
]
QUICK += ["--max_lr", 3e-3, "--warmup_steps", 2, "--num_workers", 0, "--val_examples", 16]
ANSWERS = {"cat": "it purrs", "dog": "it barks at the moon"}
shifted_or_not = pytest.mark.parametrize("shifted", [False, True])


def block_model(shifted=False, size=4):
    return roughened(
        small_model(mask_token_id=MASK, block_size=size, shifted_logits=shifted, num_key_value_heads=2)
    )


def masked(example, count, **options):
    return MaskedExamples([example] * count, MASK, 0, **options)


@shifted_or_not
def test_no_noised_token_sees_its_clean_copy_or_a_later_block(shifted):
    model, clean = block_model(shifted), torch.tensor(ROW[None, :14])
    noised = clean.where(torch.arange(14) % 3 == 0, MASK)
    before = model(noised, clean_ids=clean)
    predicted_block = (torch.arange(14) + shifted) // 4
    for position in range(14):
        block, here = position // 4, torch.arange(14) == position
        moved = (model(noised, clean_ids=clean.where(~here, 1)) != before).any(-1)[0]
        assert moved.tolist() == (predicted_block > block).tolist()
        moved = (model(noised.where(~here, 1), clean_ids=clean) != before).any(-1)[0]
        assert moved.tolist() == ((predicted_block == block) & (torch.arange(14) // 4 == block)).tolist()


@shifted_or_not
def test_the_loss_is_that_of_running_each_block_after_its_clean_prefix(shifted, tmp_path):
    qwen = save_family("qwen3", tmp_path)
    model = to_diffusion(Transformer.from_pretrained(tmp_path), MASK, block_size=4, shifted_logits=shifted)
    examples, expected = masked(TEXT, 3, block_size=4, shifted_logits=shifted), 0
    for noised, _, weights in (examples[index] for index in range(3)):
        for position in np.flatnonzero(weights) + shifted:
            start = position - position % 4
            logits = block_logits(qwen, [*ROW[:start], *noised[start : start + 4]], 4)[position - shifted]
            expected -= weights[position - shifted] * logits.log_softmax(-1)[ROW[position]]
    batch = make_batch(examples, range(3)).tensors
    torch.testing.assert_close(CrossEntropy(model)(**batch), expected, rtol=1e-4, atol=0)
    model.lm_head.register_forward_hook(lambda *_: None)  # the loss then takes the full logits
    torch.testing.assert_close(CrossEntropy(model)(**batch), expected, rtol=1e-4, atol=0)


def test_shifted_blocks_of_one_token_are_the_autoregressive_model():
    model = roughened(small_model())
    converted = to_diffusion(model, MASK, block_size=1, shifted_logits=True)
    loss = CrossEntropy(converted)(
        **make_batch(masked(TEXT, 1, block_size=1, shifted_logits=True), [0]).tensors
    )
    ids = torch.tensor(ROW[:14])
    torch.testing.assert_close(loss, F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="sum"))


def test_each_set_of_masks_has_the_weight_that_the_bound_gives_it():
    """Drawing a rate t and dividing by it gives k of n masks the weight ∫ tᵏ⁻¹(1 - t)ⁿ⁻ᵏ dt = 1 / (k C(n, k))."""
    answer = Example(ROW[:4], np.array([*ROW[1:4], IGNORE]))  # its first token is a prompt
    examples, found = (
        masked(answer, 6000, block_size=4),
        dict.fromkeys(itertools.product([0, 1], repeat=3), 0),
    )
    for ids, _, weights in (examples[index] for index in range(6000)):
        assert ids[0] == ROW[0] and ((ids == MASK) == (weights > 0)).all()
        found[tuple(ids[1:] == MASK)] += weights.max() / 6000
    expected = {key: sum(key) and 1 / (sum(key) * math.comb(3, sum(key))) for key in found}
    assert found == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize(("length", "size"), [(16, 4), (23, 3), (30, 1)])
def test_a_long_rows_parts_give_the_values_and_gradients_of_one_attention(monkeypatch, length, size):
    monkeypatch.setattr(block_attention, "SHORTEST_CUT", 0)
    qkv = torch.randn(3, 2, 2, 2 * length, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    mask = block_attention.training_mask(torch.arange(length)[None], size)
    results = (
        block_attention.attend_in_parts(*qkv, block_attention.cut_mask(mask, size)),
        F.scaled_dot_product_attention(*qkv, mask),
    )
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.square().sum(), qkv)) for out in results])


def test_text_is_learnt_and_a_resumed_run_logs_the_same_losses(cli, shards, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    chosen = ["--data_dir", shards.path, "--block_size", 4, "--context", 30, "--num_layers", 1, *QUICK]
    cli("pretrain", "--run_dir", whole, "--max_steps", 12, *chosen)
    cli("pretrain", "--run_dir", parts, "--max_steps", 5, "--schedule_steps", 12, *chosen)
    cli("pretrain", "--run_dir", parts, "--extra_steps", 7, "--device", "cpu")
    assert losses(parts) == losses(whole)
    first, last = (row["val_loss"] for row in Run(whole).rows("val_loss"))
    assert last < first - 0.3
    assert "block_size: was 4" in cli("pretrain", "--run_dir", parts, "--resume", "--block_size", 8, status=1)
    cli("export", whole, "--to", "hf", "--out", tmp_path / "out")
    assert ModelConfig.from_pretrained(tmp_path / "out").block_size == 4


@pytest.fixture
def instructions(tmp_path):
    rows = [{"instruction": question, "output": answer} for question, answer in ANSWERS.items()] * 20
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    return convert([source], tmp_path / "rows", ConvertSettings(vocab_size=400, val_fraction=0))


@shifted_or_not
def test_a_converted_model_learns_instructions_and_ends_its_answers(cli, instructions, tmp_path, shifted):
    small_model(vocab_size=instructions.vocab_size, max_position_embeddings=64).save_pretrained(
        tmp_path / "init"
    )
    chosen = ["--init", tmp_path / "init", "--block_size", 4, "--shifted_logits", shifted, "--max_steps", 120]
    chosen += ["--batch_size", 8, "--optimizer", "muon", "--max_lr", 1e-2]
    cli("pretrain", "--run_dir", tmp_path / "run", "--data_dir", instructions.path, *QUICK, *chosen)
    for question, answer in ANSWERS.items():
        result = json.loads(cli("generate", tmp_path / "run", "--chat", "--prompt", question, "--json"))
        assert (result["text"], result["finish_reason"]) == (answer, "end")


def test_nothing_after_an_answer_shows_where_it_ends():
    """A chat template closes a turn with a line end that has no label, and the next turn may share the block."""
    ids = np.arange(10, 21)
    row = Row(ids, np.where(np.isin(ids, [12, 18, 19]), ids, IGNORE))
    rows = PaddedRows(Mock(read=lambda *_: row), np.array([[0, 11]]), 32, 0, 0, block_size=4)
    assert masked(rows[0], 1, block_size=4)[0].targets.tolist() == [
        IGNORE,
        IGNORE,
        12,
        13,
        *[IGNORE] * 4,
        18,
        19,
        0,
        0,
    ]


def test_an_answer_is_padded_to_its_last_block(instructions):
    data = pretrain.load_data(
        PretrainSettings(objective="diffusion", block_size=4, data_dir=instructions.path)
    )
    lengths = {len(data.train[index].input_ids) for index in range(38)}
    assert lengths == {math.ceil(length / 4) * 4 for length in instructions.lengths()}
    assert all(data.train[index].targets[-1] == instructions.tokenizer.eos_id for index in range(38))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (4, True)),
        ({"block_size": 8}, (8, True)),
        ({"block_size": 0, "shifted_logits": False}, (None, False)),
    ],
)
def test_a_diffusion_init_keeps_its_blocks_and_shift_unless_they_are_set(tmp_path, given, expected):
    block_model(shifted=True).save_pretrained(tmp_path)
    settings = PretrainSettings(objective="diffusion", init=tmp_path, synthetic=True, **given)
    data = pretrain.load_data(settings)
    for each in (pretrain.build_model(settings, data).config, data.train, data.val):
        assert (each.block_size, each.shifted_logits) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"block_size": 4}, "Set objective to diffusion"),
        ({"shifted_logits": True}, "Set objective to diffusion"),
        ({"objective": "diffusion", "block_size": 64, "context": 32}, "exceeds the context"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(ForgeError, match=message):
        pretrain.resolve(PretrainSettings(synthetic=True, **given))
