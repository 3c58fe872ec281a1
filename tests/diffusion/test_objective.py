import math

import numpy as np
import pytest
import torch

from forge_lab.data.diffusion import MaskedExamples, diffusion_data, mask_id_of
from forge_lab.data.examples import IGNORE, SyntheticExamples, TrainingData
from forge_lab.training import CrossEntropy
from forge_lab.training.loop import make_batch
from forge_lessons.puzzles import Sorting, draw_problem, puzzle_data

from support import small_model

TEXT = SyntheticExamples(399, 16, [0])


def test_each_token_is_masked_at_the_examples_rate_and_weighs_its_inverse():
    long = SyntheticExamples(399, 20_000, [0])
    rates = []
    for index in range(100):
        ids, targets, weights = MaskedExamples(long, 399, seed=0)[index]
        masked = ids == 399
        assert np.array_equal(targets, long[index].input_ids) and np.array_equal(
            ids[~masked], targets[~masked]
        )
        assert not weights[~masked].any() and len(set(weights[masked])) == 1
        assert masked.mean() == pytest.approx(1 / weights.max(), abs=0.015)
        rates.append(masked.mean())
    assert np.quantile(rates, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.12)


def test_an_even_guess_has_the_loss_that_it_has_under_next_token_prediction():
    model = small_model(mask_token_id=399, tie_word_embeddings=False)
    model.lm_head.weight.data.zero_()
    batch = make_batch(MaskedExamples(TEXT, 399, seed=0), range(1000))
    with torch.no_grad():
        loss = CrossEntropy(model)(**batch.tensors) / batch.target_count
    assert float(loss) == pytest.approx(math.log(400), rel=0.04)


def test_noise_is_a_function_of_seed_and_index_and_validation_of_neither_seed():
    data = TrainingData(TEXT, TEXT, 399, None, "")
    first, same, other = (diffusion_data(data, mask_id_of(data), seed) for seed in (1, 1, 2))
    assert first.vocab_size == 400
    noise = [
        [part[i].weights.tolist() for i in range(5)]
        for d in (first, same, other)
        for part in (d.train, d.val)
    ]
    assert noise[0] == noise[2] != noise[4]
    assert noise[1] == noise[5]


def test_a_prompt_is_never_masked_and_all_of_the_answer_can_be():
    data = puzzle_data(Sorting(8), seed=0)
    batch = make_batch(diffusion_data(data, mask_id_of(data), 0).train, range(50)).tensors
    assert (batch["input_ids"] == 2).any(0).tolist() == [False] * 9 + [True] * 8
    assert (batch["targets"][:, :9] == IGNORE).all()
    assert (
        data.tokenizer.decode(batch["targets"][7, 9:].tolist()) == draw_problem(Sorting(8), 7, "train").answer
    )


def test_a_head_start_is_a_beginning_of_the_answer_of_any_length():
    plain, started = (puzzle_data(Sorting(8), seed=0, head_starts=flag).train for flag in (False, True))
    counts = [int((started[index].targets != IGNORE).sum()) for index in range(200)]
    assert set(counts[::2]) == {8} and set(counts[1::2]) == set(range(1, 9))
    assert all(
        np.array_equal(started[i].targets[-n - 1 :], plain[i].targets[-n - 1 :]) for i, n in enumerate(counts)
    )


def test_no_answer_of_the_test_problems_is_trained_on():
    train, val, test = (
        [draw_problem(Sorting(8), i, split) for i in range(2000)] for split in ("train", "val", "test")
    )
    assert all(answer == "".join(sorted(prompt[:-1])) and len(answer) == 8 for prompt, answer in test)
    assert not {answer for _, answer in train + val} & {answer for _, answer in test}
