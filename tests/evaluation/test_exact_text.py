"""The model gets its tokenizer's prompt, and the scorer gets the model's answer."""

import json
from types import SimpleNamespace

import pytest
import tokenizers as tk
import torch
import transformers

import forge_lab as fl
from forge_lab import ForgeError
from forge_lab.checksums import FORMAT
from forge_lab.data.conversations.chat import AnswerReader, Layout, heading_template
from forge_lab.data.tokenizer import RESERVED, WHOLE_PREFIX, Tokenizer
from forge_lab.evaluation import Scorer
from forge_lab.evaluation.scorer import UNANSWERED
from forge_lab.recipes.chat import Chat
from forge_lab.recipes.generate import Answerer, complete
from forge_lab.settings import GenerateSettings
from forge_lab.widgets import ChatBox

from support import small_model

TURNS = (
    "{%% for m in messages %%}{%% if m.role == 'user' %%}[{{ m.content }}]%s"
    "{%% else %%}%s{{ m.content }}{{ eos_token }}{%% endif %%}{%% endfor %%}%s"
)
PLAIN, SPACED, AFTER_TOKEN = TURNS % ("", "", ""), TURNS % ("", " ", ""), TURNS % ("<|bot|>", "", "")
OPENED = TURNS % ("", "", "{% if add_generation_prompt %}<think>{% endif %}")
WORDS = ["▁▁▁", "▁return", "Hm.", "\n\n", "\n\nNo.", "\n\n\n", "Four", "ab"]


def pieces(template=None, begin=("<s>",)):
    """A tokenizer like Llama 2's, which puts a space before a text and strips one when it decodes."""
    special = ["</s>", "<s>", "<sop>", "<|bot|>", "<think>", "</think>"]
    vocabulary = [*special, *(f"<0x{b:02X}>" for b in range(256)), "▁", *map(chr, range(33, 127)), *WORDS]
    ids = {token: number for number, token in enumerate(vocabulary)}
    backend = tk.Tokenizer(tk.models.BPE(ids, [("a", "b")], byte_fallback=True))
    backend.normalizer = tk.normalizers.Sequence(
        [tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")]
    )
    steps = tk.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    backend.add_special_tokens(special)
    backend.post_processor = tk.processors.TemplateProcessing(
        " ".join([*begin, "$A"]), special_tokens=[(token, ids[token]) for token in begin]
    )
    config = {"eos_token": "</s>"} | ({"bos_token": "<s>"} if begin == ("<s>",) else {})
    return Tokenizer(backend.to_str(), config | ({"chat_template": template} if template else {}))


def theirs(tokenizer):
    backend = tk.Tokenizer.from_str(tokenizer.backend.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.config)


@torch.no_grad()
def reciter(tokenizer, tokens):
    """A model that follows each of `tokens` with the next, and any other token with the end token."""
    model = small_model(
        vocab_size=tokenizer.vocab_size, max_position_embeddings=128, tie_word_embeddings=False
    )
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    embedding, ids = model.model.embed_tokens.weight, list(map(tokenizer.backend.token_to_id, tokens))
    embedding[:, 0], model.lm_head.weight[tokenizer.eos_id, 0] = 1, 3
    for number, token in enumerate(ids[:-1], 1):
        embedding[token], model.lm_head.weight[ids[number], number] = torch.eye(32)[number], 3
    return model.eval()


def harness(model, tokenizer):
    pytest.importorskip("lm_eval")
    from forge_lab.evaluation.harness import HarnessModel

    return HarnessModel(Scorer(model, tokenizer))


def ask(wrapper, method, *arguments, chat=False):
    if chat:
        arguments = (wrapper.apply_chat_template([{"role": "user", "content": arguments[0]}]), *arguments[1:])
    return getattr(wrapper, method)([SimpleNamespace(args=arguments)])[0]


def scored(tokenizer, monkeypatch, *request, **options):
    """The ids of the row that a request scores, and the tokens that count in it."""
    wrapper, rows = harness(small_model(), tokenizer), []
    likelihoods = wrapper.scorer.likelihoods
    monkeypatch.setattr(
        wrapper.scorer, "likelihoods", lambda some, **_: likelihoods(rows.extend(some) or some)
    )
    ask(wrapper, *request, **options)
    [(ids, labels)] = rows
    return ids.tolist(), [tokenizer.backend.id_to_token(token) for token in labels if token >= 0]


@pytest.mark.parametrize("begin", [("<s>",), ("<s>", "<sop>"), ("<sop>",)])
def test_every_prompt_begins_with_the_tokenizers_own_tokens_once(begin, monkeypatch):
    tokenizer = pieces(begin=begin)
    wanted = theirs(tokenizer).encode("x y")
    assert tokenizer.encode_prompt("x y") == wanted
    assert scored(tokenizer, monkeypatch, "loglikelihood", "x", " y") == (wanted, ["▁", "y"])
    for request in (("loglikelihood", "", "x y"), ("loglikelihood_rolling", "x y")):
        assert scored(tokenizer, monkeypatch, *request) == (wanted, ["▁", "x", "▁", "y"])
    headed = pieces(heading_template(tokenizer), begin)
    question = theirs(headed).apply_chat_template(
        [{"role": "user", "content": "x"}], add_generation_prompt=True
    )
    assert Layout(headed).prompt("x")[0] == question["input_ids"]
    assert question["input_ids"][: len(begin) + 1] == wanted[: len(begin) + 1]


def test_an_earlier_checkpoint_keeps_the_prompts_that_it_trained_on(tmp_path):
    pieces(begin=("<s>", "<sop>")).save_pretrained(tmp_path)
    state = {"loss_scaler": {}, "step": 1, "elapsed_s": 0, "dropped_steps": 0, "val_loss": None}
    state |= {"format": FORMAT, "format_version": 1, "files": {"tokenizer.json": None}}
    (tmp_path / "training_state.json").write_text(json.dumps(state))
    assert Tokenizer.from_pretrained(tmp_path).begin_ids == [1, 2]
    config = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    del config[WHOLE_PREFIX]
    path.write_text(json.dumps(config))
    Tokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)  # as a resumed run does
    assert Tokenizer.from_pretrained(tmp_path).begin_ids == []


@pytest.mark.parametrize("template", [PLAIN, SPACED, OPENED])
def test_a_choice_in_a_chat_is_scored_where_the_template_puts_an_answer(template, monkeypatch):
    tokenizer = pieces(template)
    talk = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    ids, counted = scored(tokenizer, monkeypatch, "loglikelihood", "x", "y", chat=True)
    assert ids == theirs(tokenizer).apply_chat_template(talk)["input_ids"][:-1]
    assert counted == ["▁"] * (template == SPACED) + ["y"]


@pytest.mark.parametrize(("answer", "counted"), [("b", ["ab"]), ("bc", ["ab", "c"]), ("c", ["c"])])
def test_an_answer_that_merges_with_its_prompt_is_scored_whole(answer, counted, monkeypatch):
    tokenizer = pieces()
    wanted = theirs(tokenizer).encode("x a" + answer)
    assert scored(tokenizer, monkeypatch, "loglikelihood", "x a", answer) == (wanted, counted)
    with pytest.raises(ForgeError, match="is empty"):
        scored(tokenizer, monkeypatch, "loglikelihood", "x a", "")


@pytest.mark.parametrize(
    ("template", "written", "answer"),
    [
        (SPACED, ["]", "▁", "O", "k"], "Ok"),
        (AFTER_TOKEN, ["<|bot|>", "▁", "O", "k"], "Ok"),
        (PLAIN, ["]", "▁▁▁", "▁return"], "    return"),
    ],
)
def test_an_answer_neither_loses_nor_doubles_a_space(template, written, answer):
    tokenizer = pieces(template)
    model, streamed = reciter(tokenizer, written), []
    chat = Chat(model, tokenizer)
    assert chat.send("x", streamed.append) == "".join(streamed) == answer
    assert Answerer(model, tokenizer)("x") == answer
    assert complete(model, tokenizer, "x", GenerateSettings(chat=True)).text == answer
    assert ask(harness(model, tokenizer), "generate_until", "x", {}, chat=True) == answer
    first, second = (
        chat.layout.prompt_ids(turns) for turns in (chat.turns[:1], [*chat.turns, chat.turns[0]])
    )
    assert tokenizer.decode(second[len(first) :]).startswith(
        tokenizer.decode(list(map(tokenizer.backend.token_to_id, written[1:])))
    )


def test_the_prompt_opens_thinking_unless_the_model_was_trained_here_without(tmp_path):
    tokenizer, question = pieces(OPENED), [{"role": "user", "content": "x"}]
    wanted = theirs(tokenizer).apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert Layout(tokenizer).prompt("x")[0] == wanted
    tokenizer.save_pretrained(tmp_path)
    assert Layout(Tokenizer.from_pretrained(tmp_path)).prompt("x")[0] == wanted[:-1]


def test_a_task_gets_the_first_space_and_no_special_token():
    tokenizer = pieces()
    wrapper = harness(reciter(tokenizer, ["<0x0A>", "▁▁▁", "▁return", "<|bot|>", "x"]), tokenizer)
    assert ask(wrapper, "generate_until", "def f():\n", {}) == "    returnx"


@pytest.mark.parametrize(("template", "start"), [(PLAIN, ["]"]), (PLAIN, ["]", "\n\n\n"]), (OPENED, [])])
def test_thinking_is_not_scored_and_holds_no_stop_string(template, start):
    tokenizer = pieces(template)
    model = reciter(tokenizer, [*start, "<think>", "Hm.", "\n\nNo.", "</think>", "\n\n", "Four", "!", "?"])
    wrapper = harness(model, tokenizer)
    assert ask(wrapper, "generate_until", "x", {"until": ["\n\n", "!"]}, chat=True) == "Four"
    assert Answerer(model, tokenizer)("x") == "Four!?" and not wrapper.scorer.notes[UNANSWERED]
    assert ask(wrapper, "generate_until", "x", {"max_gen_toks": 2}, chat=True) == ""
    assert wrapper.scorer.notes[UNANSWERED] == 1


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>a</think>\n\n    return", "    return"),
        ('<think>a</think>s.split("</think>")', 's.split("</think>")'),
        ("[THINK]a[/THINK] b", "b"),
        ('    return s.split("</think>")', '    return s.split("</think>")'),
    ],
)
def test_only_thinking_is_cut_from_plain_text(text, answer):
    assert AnswerReader()(text) == answer


def test_bytes_add_up_wherever_a_window_ends():
    tokenizer, text = pieces(), "a größe  b"
    ids = [*tokenizer.encode_prompt(text), tokenizer.eos_id] * 2
    for cut in range(1, len(ids)):
        parts = tokenizer.count_bytes(ids[:cut]), tokenizer.count_bytes(ids[cut:], ids[cut - 1])
        assert sum(parts) == 2 * len(text.encode())


def reciting(*tokens, tokenizer=None):
    """A chat whose model answers with these tokens. A prompt ends with a line's end, or with a template's bracket."""
    first, tokenizer = "]" if tokenizer else "Ċ", tokenizer or Tokenizer.train(["a"], 263)
    return Chat(reciter(tokenizer, [first, *tokens]), tokenizer)


@pytest.mark.parametrize("sentinel", RESERVED[1:])
def test_a_sentinel_ends_an_answer(sentinel):
    chat, streamed = reciting("O", "k", sentinel, "x"), []
    assert chat.send("a", streamed.append) == "".join(streamed) == chat.turns[-1].content == "Ok"
    assert not chat.notice
    llm = fl.load(chat.model, tokenizer=chat.layout.tokenizer)
    assert llm.complete("a", chat=True).text == Answerer(llm.model, llm.tokenizer)("a") == "Ok"


def test_the_marks_of_thinking_and_of_the_template_do_not_end_an_answer():
    tokenizer = pieces(PLAIN + "{# <|bot|> #}")
    chat = reciting("<think>", "H", "</think>", "<|bot|>", "k", "<sop>", "x", tokenizer=tokenizer)
    assert chat.send("a") == "<think>H</think><|bot|>k"


@pytest.mark.parametrize("tokens", [[], ["Ġ"], ["<|fim_middle|>", "x"]])
def test_an_empty_answer_is_called_empty(tokens):
    (box := ChatBox(reciting(*tokens))).send("a")
    assert box.chat.notice == "The answer is empty." and box.chat.notice in box.transcript.value
