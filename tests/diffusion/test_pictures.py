import re
from functools import partial
from html import unescape
from types import SimpleNamespace

import pytest

from forge_lab import ForgeError
from forge_lab.data import Tokenizer
from forge_lab.decoding import Denoising, Generation
from forge_lab.settings import GenerateSettings
from forge_lab.widgets import decision_map, player
from forge_lab.widgets.display import png
from forge_lessons import diffusion
from forge_lessons.diffusion import StrategyScore, score_chart, score_table
from forge_lessons.puzzles import Sorting, puzzle_data

from support import small_model

RESULT = Denoising(
    [7, 8, 9], 3, "gen_length", positions=[1, 3, 4], decided_at=[2, 3, 1], confidences=[0.2, 0.9, 1.0]
)


def test_the_player_shows_each_token_from_its_pass_on():
    html = player(RESULT, [5, 2, 6], None).data
    assert re.sub("<[^>]+>", "", html.split("<pre")[1].split(">", 1)[1]) == "5 7 6 8 9 "
    assert re.findall(r"var\(--pass\) - (\d), 1\)\">(\d)", html) == [("1", "7"), ("2", "8"), ("0", "9")]
    assert len(set(re.findall(r'confidence [\d.]+" style="background:(#\w+)', html))) == 3


def test_markup_in_a_prompt_or_an_answer_stays_text():
    plain = Tokenizer.train([], 263)
    plain.backend.add_tokens(["<script>"])
    tokenizer = Tokenizer(plain.backend.to_str(), plain.config)
    result = Denoising([263], 1, "gen_length", positions=[1], decided_at=[1], confidences=[1.0])
    html = player(result, [263], tokenizer).data
    assert "<script" not in html and unescape(html).count("<script>") == 2


def test_the_map_greys_a_position_until_it_is_decided():
    figure = decision_map({r"$\nonsense$": RESULT})
    cells = figure.axes[0].images[0].get_array()[..., :3]
    kinds = [["w" if c.min() == 1 else "g" if c.min() == c.max() else "C" for c in row] for row in cells]
    assert ["".join(row) for row in kinds] == ["ggC", "Cgw", "wCw"]
    assert png(figure)


def test_solvers_take_turns_and_their_first_call_is_not_timed(monkeypatch):
    calls = []
    monkeypatch.setattr(diffusion, "time", SimpleNamespace(perf_counter=lambda: len("".join(calls))))
    solvers = {"a": calls.append, "b": lambda prompt: calls.append(2 * prompt)}
    assert diffusion.time_in_turns(solvers, ["x", "xyz"]) == {"a": 2, "b": 4}
    assert calls == ["x", "xx", "x", "xx", "xyz", "xyzxyz"]


def test_only_whole_answers_count(monkeypatch):
    task, tokenizer = Sorting(8), puzzle_data(Sorting(8), 0).tokenizer
    first, second = (diffusion.unseen(task, index).answer for index in range(2))
    results = [Generation([], 2, "end", first), Generation([], 5, "end", second[:-1])]
    monkeypatch.setattr(diffusion, "generate_batch", lambda *_, **__: results)
    [score] = diffusion.score(task, [small_model()], tokenizer, 2)
    assert (score.name, score.accuracy, score.passes) == ("autoregressive", 0.5, 3.5) and score.seconds > 0


def test_the_chart_and_the_table_show_the_scores():
    scores = [
        StrategyScore("slow", 0.98, 24, 0.03, 24, "blind"),
        StrategyScore("fast", 0.5, 2, 0.005, 24, "blind"),
        StrategyScore("sure", 0.97, 8, 0.01, 24, "threshold"),
        StrategyScore("in the table only", 0.1, 24, 0.03, 24),
    ]
    by_tokens, by_speed = score_chart(scores).axes
    assert [line.get_xydata().tolist() for line in by_tokens.lines] == [[[1, 98], [12, 50]], [[3, 97]]]
    assert by_speed.lines[0].get_xdata() == pytest.approx([1, 6])
    assert score_table(scores).rows[1] == ["fast", "50.0%", "2.0", "12.00", "5.0", "6.0×"]


def test_a_readers_digits_are_padded_to_the_trained_length_and_the_padding_is_taken_out(monkeypatch):
    tokenizer = puzzle_data(Sorting(8), 0).tokenizer

    def perfect(_model, prompts, _settings):
        digits = tokenizer.decode(prompts[0]).removesuffix("=")
        assert len(digits) == 8
        return [SimpleNamespace(tokens=tokenizer.encode("".join(sorted(digits))))]

    monkeypatch.setattr(diffusion, "denoise", perfect)
    solve = partial(diffusion.solve, Sorting(8), None, tokenizer, settings=GenerateSettings(gen_length=8))
    assert solve("31415926=").verdict == "31415926 sorts to 11234569, says the model. That is right."
    assert solve(" 9 0 7 ").verdict.startswith(
        "907 sorts to 079, says the model. That is right. It knows only"
    )
    for prompt in ("123456789=", "why?", ""):
        with pytest.raises(ForgeError, match="up to 8 digits"):
            solve(prompt)
