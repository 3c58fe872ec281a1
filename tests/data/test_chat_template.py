"""Chat templates of several kinds, on tokenizers of several kinds, compared with transformers."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from forge_lab import ForgeError
from forge_lab.data.conversations.chat import Layout, exchange, heading_template
from forge_lab.data.instructions import check_embedding, settle_layout, tuning_data
from forge_lab.data.old_rules import as_recorded
from forge_lab.data.shards import Shards
from forge_lab.data.text.records import Turn, document_of
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.recipes.convert import convert
from forge_lab.settings import ConvertSettings, TuneSettings

from support import edit_json, rows_of, write_jsonl

PLAIN = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# Like Qwen3's: the last answer always has a think block, and the earlier ones lose theirs.
THINKING = (
    "{% if tools %}<s>system\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n"
    "{{ (m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '')).strip() }}\n</think>\n\n"
    "{% endif %}{{ parts[-1].lstrip() }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}({% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %})"
    "{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# Like gpt-oss's, it refuses a tool's result that follows no call.
STRICT = THINKING.replace(
    "<s>{{ m.role }}",
    "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls else '' }}<s>{{ m.role }}",
).replace("m.role == 'assistant' and loop.last", "false")
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


AGENT = [user("Cold?"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "-3"}, assistant("Yes")]


def save_tokenizer(folder, template=None, kind="bytes", think_is_special=False, **flags):
    """`kind` is bytes (GPT-2's), or how a space gets in front: always (Llama 2's) or first (Mistral's)."""
    letters = (
        tokenizers.pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else ["▁", *map(chr, range(127))]
    )
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(sorted(letters))}, []))
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    elif kind == "always":
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.decoder = (
            tokenizers.normalizers.Sequence(steps),
            tokenizers.decoders.Metaspace(),
        )
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    flags = {"special": True, "normalized": False} | flags
    backend.add_tokens([tokenizers.AddedToken(token, **flags) for token in ("<s>", "</s>")])
    backend.add_tokens([tokenizers.AddedToken(t, special=think_is_special) for t in ("<think>", "</think>")])
    begin = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=begin)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return Tokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def lay_out(tokenizer, record):
    """Return the ids, the trained text and the notes."""
    chat = Layout(tokenizer).format
    [row] = chat.encode_batch([document_of(record, "here", None)])
    return row.input_ids.tolist(), tokenizer.decode(row.labels[row.labels != -100].tolist()), chat.notes


@pytest.mark.parametrize("kind", ["bytes", "always", "first"])
@pytest.mark.parametrize(
    "flags", [{}, {"normalized": True}, {"special": False}, {"lstrip": True, "rstrip": True}]
)
def test_the_ids_are_transformers_however_special_tokens_are_flagged(tmp_path, kind, flags):
    ours, theirs = save_tokenizer(tmp_path, PLAIN, kind, **flags)
    messages = [user("Hi"), assistant("Yes "), user("And?"), assistant("No")]
    assert lay_out(ours, messages)[0] == theirs.apply_chat_template(messages)["input_ids"]
    prompt = Layout(ours).prompt_ids(document_of(messages[:-1], "here", None))
    assert prompt == theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert Layout(ours).end_id == theirs.eos_token_id


@pytest.mark.parametrize("kind", ["bytes", "always", "first"])
def test_a_spelled_special_token_is_text_and_changes_no_other_id(tmp_path, kind):
    ours, theirs = save_tokenizer(tmp_path, PLAIN, kind)
    harmless = theirs.apply_chat_template([user("a</Z>"), assistant("<Z>b")])["input_ids"]
    letter, stand_in = theirs.convert_tokens_to_ids(["s", "Z"])
    ids, trained, _ = lay_out(ours, [user("a</s>"), assistant("<s>b")])
    assert ids == [letter if token == stand_in else token for token in harmless] and trained == "<s>b</s>"


def test_a_spelled_special_token_survives_the_templates_filters(tmp_path):
    ours, _ = save_tokenizer(tmp_path, "{{ tools }}{{ tools | tojson(ensure_ascii=True) }}" + PLAIN)
    ids = lay_out(ours, {"prompt": "Hi", "completion": "Yes", "tools": [{"name": "1</s>2"}]})[0]
    assert (
        ours.decode(ids).startswith("""[{'name': '1</s>2'}][{"name": "1</s>2"}]<s>""")
        and ids.count(ours.eos_id) == 2
    )


@pytest.mark.parametrize("think_is_special", [False, True])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("<think>\nsky\n</think>\n\nBlue"), "<think>\nsky\n</think>\n\nBlue</s>"),
        (assistant("Blue", reasoning_content="sky"), "<think>\nsky\n</think>\n\nBlue</s>"),
        (assistant("Blue"), "<think>\n\n</think>\n\nBlue</s>"),
    ],
)
def test_all_that_follows_the_generation_prompt_is_trained(tmp_path, think_is_special, answer, expected):
    ours, theirs = save_tokenizer(tmp_path, THINKING, think_is_special=think_is_special)
    messages = [user("Hi"), assistant("<think>hm</think>Yes"), user("Colour?"), answer]
    ids, trained, notes = lay_out(ours, messages)
    assert ids == theirs.apply_chat_template(messages)["input_ids"] and trained == f"Yes</s>{expected}"
    assert list(notes.values()) == [1]  # the first answer's reasoning
    prompt = Layout(ours).prompt_ids(document_of(messages[:-1], "here", None))
    assert prompt == theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("template", [THINKING, STRICT, [("default", PLAIN), ("tool_use", STRICT)]])
def test_tools_reach_the_template_and_calls_are_trained_but_not_their_results(tmp_path, template):
    named = isinstance(template, list) and [{"name": name, "template": text} for name, text in template]
    ours, theirs = save_tokenizer(tmp_path, named or template)
    as_text = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    for call in (AGENT[1], assistant(None, function_call=as_text)):
        ids, trained, notes = lay_out(
            ours, {"messages": [AGENT[0], call, *AGENT[2:]], "tools": json.dumps(TOOLS)}
        )
        assert ids == theirs.apply_chat_template(AGENT, tools=TOOLS)["input_ids"] and not notes
        assert trained.replace("<think>\n\n</think>\n\n", "") == "weather(city=Oslo)</s>Yes</s>"


@pytest.mark.parametrize("template", [PLAIN, None])
def test_what_a_layout_has_no_place_for_is_reported(tmp_path, template):
    ours, _ = save_tokenizer(tmp_path, template)
    record = {"messages": [*AGENT[:-1], assistant("Yes", reasoning_content="below 0")], "tools": TOOLS}
    source = write_jsonl(tmp_path / "a.jsonl", [record])
    shards = convert([source], tmp_path / "out", ConvertSettings(tokenizer=str(tmp_path)))
    assert all(name in " ".join(shards.notes) for name in ("tools", "tool_calls", "reasoning_content"))
    [(_, labels)] = rows_of(shards)
    assert ours.decode([label for label in labels if label != -100]) == "Yes</s>"


@pytest.mark.parametrize("kind", ["bytes", "always", "first"])
def test_the_heading_template_gives_transformers_our_ids(tmp_path, kind):
    ours, theirs = save_tokenizer(tmp_path, kind=kind)
    theirs.chat_template = ours.config["chat_template"] = heading_template(ours)
    messages = [
        {"role": "system", "content": "Be kind"},
        user("Hi"),
        assistant("Yes"),
        user("?"),
        assistant("No"),
    ]
    assert Layout(ours).templated == (kind != "bytes")
    assert lay_out(ours, messages)[0] == theirs.apply_chat_template(messages)["input_ids"]
    prompt = Layout(ours).prompt_ids(document_of(messages[:-1], "here", None))
    assert prompt == theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]


def test_shards_made_without_the_template_do_not_carry_it(tmp_path):
    save_tokenizer(tmp_path, PLAIN, "first")
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "Yes"}])
    shards = convert(
        [source], tmp_path / "out", ConvertSettings(tokenizer=str(tmp_path), chat_template=False)
    )
    [(ids, labels)] = rows_of(shards)
    assert Layout(shards.tokenizer).prompt("Hi") == (ids[: labels.count(-100)], ids[-1])


def test_a_run_that_did_not_train_the_empty_think_block_resumes_so(tmp_path):
    ours, _ = save_tokenizer(tmp_path, THINKING)
    settings, conversations = TuneSettings(run_dir=tmp_path, context=99), [exchange("Hi", "", "Yes")]
    released = "b65e3681d0232a13a378606f9f6c22c54e95203d7b584e5096dd6be9db5ad0f1"  # what release 0.1 computes
    settle_layout(ours, settings)
    assert tuning_data(conversations, ours, settings).fingerprint != released
    older = as_recorded(released, lambda rules: rules.tuning_data(conversations, ours, settings))
    targets = older.train[0].targets
    assert older.fingerprint == released and ours.decode(targets[targets != -100].tolist()) == "Yes</s>"


def test_texts_begin_as_prompts_do_and_shards_that_do_not_are_reported(tmp_path, caplog):
    ours, theirs = save_tokenizer(tmp_path)
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "Hi"}])
    shards = convert([source], tmp_path / "out", ConvertSettings(tokenizer=str(tmp_path)))
    assert (
        rows_of(shards)[0][0]
        == [*theirs("Hi").input_ids, ours.eos_id]
        == [*ours.encode_prompt("Hi"), ours.eos_id]
    )
    shards.verify()
    assert not caplog.text
    source = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ours.encode("Hi")}])
    convert([source], tmp_path / "bare", ConvertSettings(tokenizer=str(tmp_path)))
    Shards(tmp_path / "bare").verify()
    assert "do not start with <s>" in caplog.text


def test_only_an_id_that_is_used_must_fit_the_embedding(tmp_path):
    ours, _ = save_tokenizer(tmp_path)
    size, settings = ours.vocab_size - 2, TuneSettings(run_dir=tmp_path, context=99)
    assert ours.required_vocab_size == size
    for number, text in enumerate(("Yes", "<think>")):
        source = write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
        shards = convert([source], tmp_path / str(number), ConvertSettings(tokenizer=str(tmp_path)))
        data = tuning_data([exchange("Hi", "", text)], ours, settings)
        for check in (shards.check_embedding, lambda *given, data=data: check_embedding(data, *given)):
            with pytest.raises(ForgeError, match="has 260 ids, and base only 257"):
                check(size - 1, "base")
            if text == "Yes":
                check(size, "base")
                continue
            with pytest.raises(ForgeError, match="holds <think>"):
                check(size, "base")


def test_templates_and_tokens_in_files_of_their_own_are_found(tmp_path):
    _, theirs = save_tokenizer(tmp_path)
    named = {"default": "{{ sep_token }}" + PLAIN, "tool_use": THINKING}
    PreTrainedTokenizerFast(
        tokenizer_object=theirs.backend_tokenizer, eos_token="</s>", sep_token="<sep>", chat_template=named
    ).save_pretrained(tmp_path / "saved")
    ours, theirs = (kind.from_pretrained(tmp_path / "saved") for kind in (Tokenizer, AutoTokenizer))
    for messages, tools in (([user("Hi"), assistant("Yes")], None), (AGENT, TOOLS)):
        ids = lay_out(ours, {"messages": messages, "tools": tools})[0]
        assert ids == theirs.apply_chat_template(messages, tools=tools)["input_ids"]


def test_a_prompt_that_is_not_utf8_is_refused(shards):
    for encode in (
        shards.tokenizer.encode_prompt,
        lambda t: Layout(shards.tokenizer).prompt_ids([Turn("user", t)]),
    ):
        with pytest.raises(ForgeError, match="not valid UTF-8 after 'caf'"):
            encode("caf\udce9")


def test_a_finished_conversion_knows_its_tokenizer_in_another_place(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "Yes"}])
    for name, template in {"first": PLAIN, "moved": PLAIN, "other": THINKING}.items():
        (tmp_path / name).mkdir()
        save_tokenizer(tmp_path / name, template)
    first, moved = (
        convert([source], tmp_path / "out", ConvertSettings(tokenizer=str(tmp_path / name)))
        for name in ("first", "moved")
    )
    assert moved.manifest == first.manifest
    with pytest.raises(ForgeError, match="tokenizer: was"):
        convert([source], tmp_path / "out", ConvertSettings(tokenizer=str(tmp_path / "other")))


@pytest.mark.parametrize("field", ["thinking", "reasoning", "reasoning_content"])
def test_reasoning_reaches_a_template_under_its_own_name(tmp_path, field):
    ours, theirs = save_tokenizer(
        tmp_path, PLAIN.replace("{{ m.content", f"{{{{ m.{field} }}}}{{{{ m.content")
    )
    messages = [user("Hi"), assistant("Yes", **{field: "Hmm. "})]
    ids, trained, notes = lay_out(ours, {"messages": messages})
    assert (ids, trained, notes) == (theirs.apply_chat_template(messages).input_ids, "Hmm. Yes</s>", {})


@pytest.mark.parametrize("named", [{"additional_special_tokens": ["<end>"]}, {"eos_token": "<end>"}])
def test_a_token_that_only_the_config_names_is_a_token_as_in_transformers(tmp_path, named):
    save_tokenizer(tmp_path, PLAIN.replace("</s>", "<end>"))
    edit_json(tmp_path / "tokenizer_config.json", **named)
    messages = [user("Hi"), assistant("Yes")]
    ids, trained, _ = lay_out(Tokenizer.from_pretrained(tmp_path), {"messages": messages})
    assert (ids, trained) == (
        AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages).input_ids,
        "Yes<end>",
    )
