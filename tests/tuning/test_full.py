"""`tune --full`, on our transformer and on one that only transformers implements."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from forge_lab.data.examples import IGNORE
from forge_lab.data.tokenizer import tokenizer_in
from forge_lab.errors import ForgeError
from forge_lab.recipes import tune
from forge_lab.runs import Run
from forge_lab.training.loop import make_batch

from support import losses, small_model, write_jsonl

TEMPLATE = (  # it ends a turn with another token than the config's end token
    "{% for m in messages %}<|fim_prefix|>{{ m.role }}\n{{ m.content }}<|file_sep|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|fim_prefix|>assistant\n{% endif %}"
)
ANSWERS = {"Name a colour.": "It is blue.", "Name a number.": "Seven", "Say nothing new.": "No."}


@pytest.fixture(scope="module", params=["ours", "template", "gpt2"])
def chat_run(request, shards, make_base, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    if request.param == "gpt2":
        base = make_base("gpt2", resid_pdrop=0, attn_pdrop=0, embd_pdrop=0)
    else:
        base = folder / "base"
        small_model(max_position_embeddings=16, eos_token_id=0).save_pretrained(base)
        shards.tokenizer.save_pretrained(base)
        if request.param == "template":
            (base / "chat_template.jinja").write_text(TEMPLATE)
    records = [{"instruction": question, "output": answer} for question, answer in ANSWERS.items()]
    chosen = {"full": True, "model": base, "dataset": write_jsonl(folder / "qa.jsonl", records)}
    return tune.tune(settings(folder / "run", epochs=80, batch_size=3, grad_accum=1, max_lr=5e-3, **chosen))


def test_transformers_chats_with_the_checkpoint_and_its_export_as_we_do(chat_run, cli, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cli("export", chat_run.run.path, "--out", tmp_path / "export")
    for folder in (chat_run.checkpoint, tmp_path / "export"):
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        for question, answer in ANSWERS.items():
            ours = json.loads(cli("generate", folder, "--prompt", question, "--chat", "--json"))
            assert (ours["text"], ours["finish_reason"]) == (answer, "end")
            turn = [{"role": "user", "content": question}]
            ids = tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, return_tensors="pt"
            ).input_ids
            assert model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :].tolist() == ours["tokens"]
    assert tune.answerer(chat_run.run.path, "cpu")("Name a number.") == "Seven"


@pytest.mark.parametrize("chat_run", ["ours", "template"], indirect=True)
def test_llama_cpp_chats_with_it_as_we_do(chat_run, program, cli, tmp_path):
    cli("export", chat_run.run.path, "--to", "gguf", "--out", tmp_path / "chat.gguf")
    flags = ["--jinja", "-cnv", "--temp", "0", "-n", "20", "--simple-io", "--no-display-prompt", "-t", "1"]
    command = [program("llama-completion"), "-m", tmp_path / "chat.gguf", *flags, "-p", "Name a colour."]
    # Left waiting for the next turn, since it may lose its last output when it exits.
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        answer = chat.stdout.readline()
        chat.kill()
    assert answer == "It is blue.\n"


@pytest.mark.parametrize("chat_run", ["template"], indirect=True)
def test_either_stage_of_qat_starts_from_it_and_keeps_its_template(chat_run, shards, cli, tmp_path):
    pairs = chat_run.run.record()["settings"]["dataset"]
    cli("convert", pairs, "--out", tmp_path / "rows", "--tokenizer", chat_run.checkpoint)
    small = ["--init", chat_run.run.path, "--batch_size", 1, "--grad_accum", 1, "--num_workers", 0]
    small += ["--log_every", 1, "--val_examples", 1]
    cli("qat", "--run_dir", tmp_path / "1", "--data_dir", shards.path, "--max_steps", 1, *small)
    second = ["--run_dir", tmp_path / "2", "--data_dir", tmp_path / "rows", "--stage", 2, "--epochs", 10]
    cli("qat", *second, *small)
    cli("qat", "--run_dir", tmp_path / "2", "--extra_steps", 1)
    shares = [row["lambda"] for row in Run(tmp_path / "2").rows("lambda")]
    assert shares[0] < shares[-1] == 1
    for stage in "12":
        saved = Run(tmp_path / stage).latest_checkpoint()
        assert tokenizer_in(saved).config["chat_template"] == TEMPLATE
        assert 6 in json.loads((saved / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_loss_and_gradients_are_those_of_transformers_on_each_example_alone(
    kind, make_base, settings, tmp_path
):
    from transformers import AutoModelForCausalLM

    folder = make_base(kind, num_key_value_heads=2, head_dim=16)
    chosen = tune.resolve(settings(tmp_path, model=folder, full=True))
    data = tune.load_data(chosen)
    model, batch = tune.build_model(chosen, data), make_batch(data.train, range(4)).tensors
    loss = tune.AnswerLoss(model)(**batch)
    loss.backward()
    reference, expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0
    for ids, targets, _ in (data.train[index] for index in range(4)):
        logits = reference(torch.tensor(ids)[None]).logits[0]
        assert targets[0] == IGNORE
        expected += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")
    expected.backward()
    torch.testing.assert_close(loss, expected)
    ours = dict(getattr(model, "network", model).named_parameters())
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(ours[name].grad, weight.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gpt2", {}), ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 3})],
)
def test_a_resumed_run_is_the_same_and_needs_no_base(kind, changes, make_base, settings, tmp_path):
    chosen = {"model": make_base(kind, **changes), "full": True, "schedule_steps": 4}
    whole = tune.tune(settings(tmp_path / "whole", max_steps=4, **chosen))
    tune.tune(settings(tmp_path / "parts", max_steps=2, **chosen))
    chosen["model"].rename(tmp_path / "gone")
    with pytest.raises(ForgeError, match="Leave model out"):
        tune.tune(settings(tmp_path / "parts", extra_steps=2))
    parts = tune.tune(tune.TuneSettings(run_dir=tmp_path / "parts", extra_steps=2, device="cpu"))
    assert losses(parts.run.path) == losses(whole.run.path)
    stored = [load_file(result.checkpoint / "model.safetensors") for result in (whole, parts)]
    torch.testing.assert_close(*stored, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("mixtral", {}), ("qwen3_moe", {"output_router_logits": True}), ("jetmoe", {"aux_loss_coef": 0.5})],
)
def test_a_mixture_of_experts_trains_on_transformers_loss_and_validates_on_cross_entropy(
    kind, changes, make_experts, settings, tmp_path
):
    from transformers import AutoModelForCausalLM

    folder = make_experts(kind, **changes or {"router_aux_loss_coef": 0.5})
    chosen = tune.resolve(settings(tmp_path, model=folder, full=True))
    data = tune.load_data(chosen)
    objective, batch = tune.AnswerLoss(tune.build_model(chosen, data)), make_batch(data.train, range(4))
    ids, targets = batch.tensors["input_ids"], batch.tensors["targets"]
    mask = torch.arange(ids.shape[1]) < torch.tensor(batch.lengths)[:, None]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference(ids, mask.long(), labels=targets, shift_labels=targets, output_router_logits=True)
    loss = objective.train()(**batch.tensors) / batch.target_count
    torch.testing.assert_close(loss, expected.loss)
    (loss + expected.loss).backward()
    ours = dict(objective.model.network.named_parameters())
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(ours[name].grad, weight.grad, atol=1e-5, rtol=1e-3)
    plain = torch.nn.functional.cross_entropy(expected.logits.transpose(1, 2), targets)
    assert loss > plain + 1e-3 and objective(**batch.idle().tensors) == 0
    torch.testing.assert_close(objective.eval().cross_entropy(**batch.tensors) / batch.target_count, plain)


def test_its_rate_follows_the_width_and_adapter_settings_are_refused(base, tmp_path):
    given = tune.TuneSettings(model=base, full=True, device="cpu")
    chosen = tune.resolve(given, tune.Workspace(tmp_path, "cpu"))
    assert (chosen.run_dir.name, chosen.max_lr, chosen.min_lr) == ("tuned", 1.3e-3, pytest.approx(1.3e-4))
    with pytest.raises(ForgeError, match="use_4bit is for adapters"):
        tune.resolve(given.replace(run_dir=tmp_path, use_4bit=True))
