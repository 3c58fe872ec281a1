import io

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forge_lab.errors import ForgeError
from forge_lab.recipes.chat import Chat
from forge_lab.recipes.loading import load_model
from forge_lab.recipes.tune import tune
from forge_lab.settings import ChatSettings, TuneSettings
from forge_lab.widgets.chat import ChatBox

from support import write_jsonl


def messages(*texts):
    return [
        {"role": role, "content": text}
        for role, text in zip(("system", *["user", "assistant"] * 2), texts, strict=False)
    ]


@pytest.fixture(scope="module")
def tuned(pretrained, tmp_path_factory):
    """It answers "again" by what was said before."""
    folder = tmp_path_factory.mktemp("chat")
    talks = [messages("ok", "a", "<b>", "again", "def"), messages("ok", "again", "class")]
    talks.append(messages("ok", "a b " * 28, "x"))  # the model's context grows to its longest example
    dataset = write_jsonl(folder / "talks.jsonl", [{"messages": talk} for talk in talks])
    steps = {
        "max_steps": 120,
        "schedule_steps": 120,
        "max_lr": 1e-2,
        "grad_accum": 1,
        "batch_size": 3,
        "val_every": 120,
    }
    settings = TuneSettings(
        run_dir=folder / "run", model=pretrained.path, dataset=dataset, full=True, device="cpu", **steps
    )
    return tune(settings).checkpoint


@pytest.fixture
def chat(tuned):
    return Chat(*load_model(tuned, "cpu"), ChatSettings(system="ok", gen_length=8))


def test_a_second_turn_reuses_the_cache_and_equals_transformers(chat, tuned):
    pieces = []
    assert chat.send("a", pieces.append) == "".join(pieces) == "<b>" and len(pieces) > 1
    assert chat.send("again") == "def" and not chat.notice
    tokenizer, network = AutoTokenizer.from_pretrained(tuned), AutoModelForCausalLM.from_pretrained(tuned)
    first, second = (
        tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
        for talk in (messages("ok", "a"), messages("ok", "a", "<b>", "again"))
    )
    assert chat.cache.reused > len(first)
    written = network.generate(torch.tensor([second]), max_new_tokens=8, do_sample=False)[0, len(second) :]
    assert tokenizer.decode(written) == "def<|endoftext|>"


def test_old_turns_are_dropped_and_a_refused_message_changes_nothing(chat):
    for _ in range(4):
        chat.send("a")
    assert "oldest turns" in chat.notice and len(chat.turns) < 8
    before = list(chat.turns)
    with pytest.raises(ForgeError, match="Shorten it"):
        chat.send("a b " * 500)
    assert chat.turns == before


def test_the_command_reads_a_message_a_line(tuned, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\r\n\nagain\n/reset\nagain\n/exit\na\n"))
    assert cli("chat", tuned, "--system", "ok", "--gen_length", 8) == "<b>\ndef\nclass\n"


def test_the_box_streams_text_as_text(chat):
    box, shown = ChatBox(chat), []
    box.transcript.observe(lambda change: shown.append(change["new"]), "value")
    box.field.value = "a"
    box.send_button.click()
    assert "&lt;b&gt;" in shown[-1] and "<b>" not in shown[-1] and len(shown) > 2 and not box.field.value
    box.send(long := "a b " * 500)
    assert "Shorten it" in shown[-1] and box.field.value == long and not box.send_button.disabled
    box.reset_button.click()
    assert "&lt;b" not in shown[-1] and not chat.turns


def test_a_stopped_exchange_is_shown_and_the_model_forgets_it(chat):
    box = ChatBox(chat)
    box.transcript.observe(lambda change: "&lt;" in change["new"] and box.stop_button.click(), "value")
    box.send("a")
    assert "Stopped" in box.transcript.value and "&gt;" not in box.transcript.value and not chat.turns
    box.transcript.unobserve_all("value")
    box.send("a")
    assert [turn.content for turn in chat.turns] == ["a", "<b>"] and box.stop_button.disabled


def test_the_box_shows_any_error_of_the_model(chat):
    chat.model.forward = lambda *_, **__: 1 / 0
    (box := ChatBox(chat)).send("a")
    assert "ZeroDivisionError" in box.transcript.value and box.field.value == "a"
