import itertools
import json
import math
import shutil
import statistics

import numpy as np
import pytest
import torch
from tiny_families import roughened
from transformers import AutoModelForCausalLM

from forge_lab.data.examples import IGNORE, Row
from forge_lab.data.shards import Shards
from forge_lab.errors import ForgeError
from forge_lab.evaluation import Scorer, continuation_row
from forge_lab.evaluation.text import _retokenised, score_text, split_of
from forge_lab.models.causal import CausalModel
from forge_lab.models.ternary import pack, ternarize
from forge_lab.recipes.convert import convert
from forge_lab.recipes.loading import load_model
from forge_lab.scores import SCORES_FILE, Score, latest_scores, ratio_with_error
from forge_lab.settings import ConvertSettings, EvalSettings

from support import small_model, write_jsonl

PAIRS = [([5, 6, 7], [8]), ([5, 6, 7], [9]), ([5], [6, 7, 8]), ([*range(10, 30)], [3, 4]), ([9, 9], [])]


@pytest.mark.parametrize("kind", ["dense", "packed", "hooked", "transformers"])
def test_a_batch_gives_each_rows_own_log_probability(kind, tmp_path):
    model = roughened(small_model()).eval()
    if kind == "packed":
        model = pack(ternarize(model))
    elif kind == "hooked":
        model.register_forward_hook(lambda _, __, logits: logits.tanh())
    elif kind == "transformers":
        model.save_pretrained(tmp_path)
        model = CausalModel(AutoModelForCausalLM.from_pretrained(tmp_path)).eval()
    pairs = [*PAIRS, ([1, 2], [int(model(torch.tensor([[1, 2]]))[0, -1].argmax())])]
    found = Scorer(model, None, EvalSettings(batch_size=3)).likelihoods([continuation_row(*p) for p in pairs])
    for (context, ending), (log_prob, _) in zip(pairs, found, strict=True):
        table = model(torch.tensor([context + ending]))[0].log_softmax(-1)[len(context) - 1 :]
        assert log_prob == pytest.approx(sum(table[n, t].item() for n, t in enumerate(ending)), abs=1e-3)
    assert Scorer(model, None).context == 32
    assert found[-1].greedy and not found[2].greedy


def test_a_long_context_is_cut_and_a_long_answer_refused():
    scorer = Scorer(roughened(small_model()), None)
    long, cut = scorer.likelihoods([continuation_row(range(start, 50), [1, 2]) for start in (0, 19)])
    assert long == cut and sum(scorer.notes.values()) == 1
    with pytest.raises(ForgeError, match="answer of 40 tokens does not fit"):
        scorer.likelihoods([continuation_row([1], range(40))])


@pytest.mark.parametrize("changes", [{}, {"shifted_logits": True}, {"block_size": 2}])
@torch.no_grad()
def test_the_diffusion_bound_is_the_mean_over_every_order_of_unmasking(changes):
    model = roughened(small_model(mask_token_id=2, **changes)).eval()
    ids, shift = [5, 6, 7, 8, 9, 10], int("shifted_logits" in changes)

    def revealed_in(order):
        """Later blocks are cut off, so that a block model needs no clean row."""
        seen = ids[: max(order) + 1]
        for step, place in enumerate(order):
            noisy = [2 if i in order[step:] else token for i, token in enumerate(seen)]
            yield model(torch.tensor([noisy]))[0, place - shift].log_softmax(-1)[ids[place]].item()

    blocks = [[3], [4, 5]] if "block_size" in changes else [[3, 4, 5]]
    exact = sum(statistics.mean(sum(revealed_in(o)) for o in itertools.permutations(b)) for b in blocks)
    scorer, row = (
        Scorer(model, None, EvalSettings(draws=1500, batch_size=256)),
        continuation_row(ids[:3], ids[3:]),
    )
    [alone], [_, padded] = (
        scorer.likelihoods([row]),
        scorer.likelihoods([continuation_row(range(3, 20), [4]), row]),
    )
    assert alone.log_prob == pytest.approx(exact, rel=0.01)
    assert padded.log_prob == pytest.approx(alone.log_prob, abs=1e-4)


def test_block_size_overrides_the_models_own_and_the_last_block_is_whole():
    def log_prob(own, given, ids):
        model = roughened(small_model(mask_token_id=2, block_size=own))
        labels = np.where(np.arange(len(ids)) == 4, ids, IGNORE)
        [found] = Scorer(model, None, EvalSettings(block_size=given)).likelihoods(
            [Row(np.array(ids), labels)]
        )
        assert model.config.block_size == own
        return found.log_prob

    ids = [5, 6, 7, 8, 9]
    assert log_prob(4, 0, ids) == log_prob(None, None, ids) != log_prob(4, None, ids)
    assert log_prob(None, 4, ids) == log_prob(4, None, ids) == log_prob(4, None, [*ids, 2, 2, 2])


def test_shards_give_the_loss_of_transformers_and_the_run_keeps_it(pretrained, shards, cli, tmp_path):
    run = shutil.copytree(pretrained.path, tmp_path / "small", ignore=shutil.ignore_patterns(SCORES_FILE))
    printed = json.loads(
        cli("eval", run, "--data_dir", shards.path, "--limit", 1, "--json", "--device", "cpu")
    )
    bits, loss, perplexity = (Score(**score) for score in printed["scores"])
    document = next(shards.rows("val")).input_ids.tolist()
    ids, network = (
        [shards.tokenizer.eos_id, *document],
        AutoModelForCausalLM.from_pretrained(pretrained.latest_checkpoint()),
    )
    windows = [torch.tensor([ids[start : start + 65]]) for start in range(0, len(document), 64)]
    nats = sum(network(w, labels=w).loss.item() * (w.numel() - 1) for w in windows)
    assert loss.value == pytest.approx(nats / len(document), rel=1e-5) and 0 < loss.stderr < 0.2
    assert (perplexity.value, perplexity.chance) == (pytest.approx(math.exp(loss.value)), 400)
    size = len(shards.tokenizer.decode(document[:-1]).encode())
    of_end = -network(windows[-1]).logits[0, -2].log_softmax(-1)[shards.tokenizer.eos_id].item()
    assert bits.value == pytest.approx((nats - of_end) / math.log(2) / size, rel=1e-5)
    assert latest_scores(run) == (12, [bits, loss, perplexity])
    assert f"bits_per_byte {bits}" in cli("runs", tmp_path)


@pytest.mark.parametrize("labelled", [False, True])
def test_shards_of_another_tokenizer_give_the_same_scores(pretrained, shards, tmp_path, labelled):
    texts = [f"def größe_{n}(self):\n    return self.items[{n}] * 2\n" * 3 for n in range(4)]
    records = [{"instruction": "Write it.", "output": text} if labelled else {"text": text} for text in texts]
    source = write_jsonl(tmp_path / "records.jsonl", records)
    own = convert([source], tmp_path / "own", ConvertSettings(tokenizer=shards.path, val_fraction=0))
    other = convert([source], tmp_path / "other", ConvertSettings(vocab_size=280, val_fraction=0))
    assert other.count_tokens() != own.count_tokens()
    for theirs, ours in zip(other.rows(), own.rows(), strict=True):
        again = _retokenised(theirs, other.tokenizer, own.tokenizer)
        assert np.array_equal(again.labels, ours.labels_or_ids()) and (IGNORE in again.labels) == labelled
    scorer = Scorer(*load_model(pretrained.path, "cpu"))
    theirs, ours = ([s.value for s in score_text(scorer, split_of(each, "all"))] for each in (other, own))
    assert theirs == ours


def test_a_diffusion_models_scores_are_marked_as_bounds(shards):
    scorer = Scorer(
        small_model(mask_token_id=2), shards.tokenizer, EvalSettings(limit=1, draws=2, batch_size=64)
    )
    _, loss, _ = score_text(scorer, split_of(shards, "val"))
    assert str(loss).startswith("≤ ") and loss.value == pytest.approx(loss.chance, rel=0.1)


def test_ids_outside_the_models_vocabulary_are_refused(fixtures):
    with pytest.raises(ForgeError, match="holds the id 65,000"):
        score_text(Scorer(small_model(), None), split_of(Shards(fixtures / "megatron"), "all"))


def test_the_standard_error_of_a_mean():
    values = [1, 0, 0, 1, 1]
    assert ratio_with_error(values, [1] * 5) == pytest.approx((0.6, statistics.stdev(values) / 5**0.5))
    assert ratio_with_error([3], [2]) == (1.5, None)
