import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.examples import IGNORE
from forge_lab.data.tokenizer import tokenizer_in
from forge_lab.errors import ForgeError
from forge_lab.models.causal import CausalModel
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel, find_targets
from forge_lab.recipes import tune
from forge_lab.recipes.export import export
from forge_lab.recipes.generate import load_model
from forge_lab.settings import ExportSettings
from forge_lab.training.accelerator import CompiledLayers
from forge_lab.training.loop import make_batch

from support import edit_json, losses

ATTENTION = ["k_proj", "o_proj", "q_proj", "v_proj"]
SEPARATE = sorted([*ATTENTION, "down_proj", "gate_proj", "up_proj"])
ARCHITECTURES = {
    "llama": ({}, SEPARATE),
    "gpt2": ({}, ["c_attn", "c_fc", "c_proj"]),
    "phi3": ({}, ["down_proj", "gate_up_proj", "o_proj", "qkv_proj"]),
    "gpt_neox": ({}, ["dense", "dense_4h_to_h", "dense_h_to_4h", "query_key_value"]),
    "gemma2": ({"num_key_value_heads": 2, "head_dim": 16, "final_logit_softcapping": 1.0}, SEPARATE),
    "granite": ({"logits_scaling": 8.0}, SEPARATE),
    "mamba": ({}, ["in_proj"]),
}
# CodeLlama's tokenizer has these special tokens, and no test's base declares the second as an end token.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}▁<PRE>{{ m.content }}▁<EOT>{% endfor %}"
    "{{ '<s>assistant▁<PRE>' if add_generation_prompt else '' }}"
)


def prepared(settings):
    settings = tune.resolve(settings)
    data = tune.load_data(settings)
    return tune.build_model(settings, data), make_batch(data.train, range(4)).tensors


def theirs(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_and_gradients_are_those_of_plain_peft_on_each_example_alone(
    make_base, settings, tmp_path, kind
):
    from peft import PeftModel

    changes, targets = ARCHITECTURES[kind]
    folder = make_base(kind, **changes)
    model, batch = prepared(settings(tmp_path / "run", model=folder))
    for weight in model.adapter_weights().values():
        torch.nn.init.normal_(weight, std=0.05)
    loss = tune.AnswerLoss(model).eval()(**batch)
    loss.backward()
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert sorted(config["target_modules"]) == targets
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (16, 32, 0)

    reference, expected = PeftModel.from_pretrained(theirs(folder), tmp_path, is_trainable=True).eval(), 0
    for ids, wanted in zip(batch["input_ids"], batch["targets"], strict=True):
        length = int((wanted != IGNORE).nonzero()[-1]) + 1
        row = torch.cat([ids[:length], wanted[length - 1 : length]])[None]
        labels = torch.cat([torch.tensor([IGNORE]), wanted[:length]])[None]
        expected += reference(input_ids=row, labels=labels).loss * (wanted != IGNORE).sum()
    expected.backward()
    torch.testing.assert_close(loss, expected)
    ours = dict(model.network.named_parameters())
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(ours[name].grad, weight.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "expected"), [("llama", ATTENTION), ("gpt2", ["attn.c_proj", "c_attn"])])
def test_attention_means_its_projections_alone(make_base, kind, expected):
    assert find_targets(theirs(make_base(kind)), "attention") == expected


def test_a_row_without_targets_gives_every_adapter_a_zero_gradient(settings, tmp_path):
    model, batch = prepared(settings(tmp_path))
    loss = tune.AnswerLoss(model)(batch["input_ids"][:1], torch.full_like(batch["targets"][:1], IGNORE))
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.adapter_weights().values())
    assert model(batch["input_ids"]).shape[:2] == batch["input_ids"].shape


def test_peft_can_still_disable_and_merge_the_adapter(settings, tmp_path):
    model, batch = prepared(settings(tmp_path))
    base = model.eval()(batch["input_ids"])
    for weight in model.adapter_weights().values():
        torch.nn.init.normal_(weight, std=0.05)
    adapted = model(batch["input_ids"])
    assert not torch.allclose(adapted, base, atol=1e-3)
    with model.network.disable_adapter():
        torch.testing.assert_close(model(batch["input_ids"]), base)
    model.network.merge_adapter()
    torch.testing.assert_close(model(batch["input_ids"]), adapted)


def test_a_gpus_kind_of_step_compiles_with_a_bf16_base_and_fp32_adapters(settings, tmp_path, monkeypatch):
    model, batch = prepared(chosen := settings(tmp_path, lora_dropout=0))
    half = LoraModel(model.base, chosen, torch.device("cpu"), torch.bfloat16)
    kinds = {(weight.requires_grad, weight.dtype) for weight in half.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    half.train().set_grad_checkpoint(True)
    graphs = []

    def backend(graph, inputs):
        graphs.append(sum(isinstance(tensor, torch.nn.Parameter) for tensor in inputs))
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    objective = tune.AnswerLoss(half)
    with CompiledLayers(objective, torch.device("cpu")).active(any_length=True):
        with torch.autocast("cpu", torch.bfloat16):
            loss = objective(**batch)
        loss.backward()
    whole_layer = len(list(half.unwrapped.model.layers[0].parameters()))
    assert graphs == [whole_layer] or (not graphs and torch.__version__ < "2.11")
    torch.testing.assert_close(loss, tune.AnswerLoss(model)(**batch), rtol=0.02, atol=0)


def test_dropout_changes_the_losses_and_recomputing_activations_does_not(settings, tmp_path):
    for name in ("false", "true"):
        tune.tune(settings(tmp_path / name, grad_checkpoint=name, lora_dropout=0.05, epochs=2))
    assert losses(tmp_path / "true") == pytest.approx(losses(tmp_path / "false"), rel=1e-5)
    tune.tune(settings(tmp_path / "without", lora_dropout=0, epochs=2))
    assert losses(tmp_path / "without") != pytest.approx(losses(tmp_path / "false"), rel=1e-4)


def test_qlora_holds_nf4_and_a_validation_leaves_its_gradients_alone(settings, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model, batch = prepared(settings(tmp_path, use_4bit=True, lora_dropout=0))
    layers = [layer for layer in model.modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)]
    states = {(layer.weight.quant_state.quant_type, layer.weight.quant_state.nested) for layer in layers}
    assert len(layers) == 14 and states == {("nf4", True)}
    objective, gradients = tune.AnswerLoss(model), []
    for _ in range(2):
        objective.train().zero_grad()
        objective(**batch).backward()
        gradients.append([weight.grad.clone() for weight in model.adapter_weights().values()])
        with torch.no_grad():
            objective.eval()(**batch)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("use_4bit", [False, True])
def test_a_resumed_run_is_the_same_bit_for_bit_dropout_included(settings, tmp_path, use_4bit):
    if use_4bit:
        pytest.importorskip("bitsandbytes")
    chosen = {"use_4bit": use_4bit, "lora_dropout": 0.3, "schedule_steps": 6, "val_fraction": 0.3}
    whole = tune.tune(settings(tmp_path / "whole", max_steps=6, **chosen))
    tune.tune(settings(tmp_path / "parts", max_steps=3, **chosen))
    parts = tune.tune(tune.TuneSettings(run_dir=tmp_path / "parts", extra_steps=3, device="cpu"))
    assert losses(parts.run.path) == losses(whole.run.path)
    assert whole.val_loss < whole.run.rows("val_loss")[0]["val_loss"] - 0.1
    stored = [load_file(result.checkpoint / "adapter_model.safetensors") for result in (whole, parts)]
    torch.testing.assert_close(*stored, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_export_is_the_adapter_merged_into_its_base(make_base, settings, tmp_path, kind):
    from peft import AutoPeftModelForCausalLM

    result = tune.tune(settings(tmp_path / "run", model=(folder := make_base(kind)), epochs=1))
    assert "merged" in str(export(result.run.path, tmp_path / "merged", ExportSettings()))
    assert not list((tmp_path / "merged").glob("adapter*"))
    ids = torch.arange(3, 20)[None]
    expected = AutoPeftModelForCausalLM.from_pretrained(result.checkpoint, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(theirs(tmp_path / "merged")(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert (theirs(folder)(ids).logits - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"lora_targets": "q_prj"}, "Did you mean q_proj"),
        ("gpt2", {"context": 129}, "takes 128 tokens"),
        ("mixtral", {"lora_dropout": 0.1}, "no dropout for the adapters of experts"),
        ("bert", {}, "is an encoder"),
        (
            "mamba",
            {"lora_targets": "attention"},
            "finds no layer in this model. Set it to some of: .*in_proj",
        ),
    ],
)
def test_what_cannot_be_tuned_is_refused_and_nothing_is_written(
    make_base, settings, tmp_path, kind, changes, message
):
    with pytest.raises(ForgeError, match=message):
        tune.tune(settings(tmp_path / "run", model=make_base(kind), **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (512, {"target_modules": ["q_proj", "lm_head"]}),
        (512, {"target_modules": ["embed_tokens"], "use_dora": True}),
        (512, {"modules_to_save": ["lm_head"]}),
        (515, {}),
        (515, {"target_modules": ["embed_tokens", "lm_head"]}),
        (515, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (515, {"trainable_token_indices": [512, 513, 514]}),
        (500, {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_adapters_on_the_vocabulary_give_pefts_logits(make_base, tmp_path, tied, rows, options):
    from peft import LoraConfig, get_peft_model

    network = theirs(make_base(tie_word_embeddings=tied))
    network.resize_token_embeddings(rows, mean_resizing=False)
    adapted = get_peft_model(network, LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    ids = torch.arange(rows - 16, rows)[None]
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
        adapted.save_pretrained(tmp_path / "adapter", safe_serialization=tied)  # else adapter_model.bin
        expected = adapted(ids).logits
    export(tmp_path / "adapter", tmp_path / "merged", ExportSettings())
    found = [load_model(tmp_path / name, "cpu")[0](ids) for name in ("adapter", "merged")]
    for logits in (*found, theirs(tmp_path / "merged")(ids).logits):
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_that_cannot_be_merged_runs_and_its_export_is_refused(base, tmp_path):
    from peft import LoraConfig, get_peft_model

    config, ids = LoraConfig(lora_bias=True, init_lora_weights=False), torch.arange(3, 20)[None]
    adapted = get_peft_model(theirs(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(load_model(tmp_path / "adapter", "cpu")[0](ids), adapted(ids).logits)
    with pytest.raises(ForgeError, match="cannot be merged"):
        export(tmp_path / "adapter", tmp_path / "merged", ExportSettings())


def test_a_merge_that_changes_the_logits_is_not_kept(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("forge_lab.recipes.export.merge_adapter", lambda network: network.unload())
    with pytest.raises(ForgeError, match="logits differ"):
        export(tuned.run.path, tmp_path / "merged", ExportSettings())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("pickled", [True, False])
def test_a_base_may_be_pickled_or_store_its_tied_weight_as_the_head(make_base, settings, tmp_path, pickled):
    folder, ids = make_base("gpt2"), torch.arange(3, 20)[None]
    expected, tensors = theirs(folder)(ids).logits, {}
    for path in folder.glob("model*"):
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        tensors["lm_head.weight"] = tensors.pop("transformer.wte.weight")
        save_file(tensors, folder / "model.safetensors")
    torch.testing.assert_close(prepared(settings(tmp_path, model=folder))[0].eval()(ids), expected)


@pytest.mark.parametrize("kind", ["qwen2_moe", "phimoe"])  # one has a shared expert, one a linear router
def test_experts_are_adapted_and_balanced_and_their_router_is_not_adapted(
    make_experts, settings, tmp_path, kind
):
    from peft import PeftModel

    chosen = {"model": (folder := make_experts(kind, router_aux_loss_coef=0.5)), "schedule_steps": 2}
    whole = tune.tune(settings(tmp_path / "whole", max_steps=2, **chosen))
    tune.tune(settings(tmp_path / "parts", max_steps=1, grad_checkpoint=True, **chosen))
    tune.tune(settings(tmp_path / "parts", extra_steps=1, **chosen))
    tune.tune(settings(tmp_path / "unbalanced", max_steps=1, balance_weight=0, **chosen))
    assert losses(tmp_path / "parts") == pytest.approx(losses(whole.run.path), rel=1e-5)
    assert losses(whole.run.path)[1] > losses(tmp_path / "unbalanced")[1] + 0.5

    export(whole.run.path, tmp_path / "merged", ExportSettings())
    before, merged, ids = theirs(folder), theirs(tmp_path / "merged"), torch.arange(3, 20)[None]
    weights = merged.model.layers[0].mlp.state_dict()
    same = [name for name, w in before.model.layers[0].mlp.state_dict().items() if w.equal(weights[name])]
    assert same in (["gate.weight"], ["router.weight"])
    expected = PeftModel.from_pretrained(before, whole.checkpoint)(ids).logits
    torch.testing.assert_close(merged(ids).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def make_untrained(make_base):
    """Saves a base whose template ends a turn with a token that is one of several equal rows. Also returns ids."""

    def make(tied):
        folder = make_base(tokenizer={"chat_template": TEMPLATE}, tie_word_embeddings=tied)
        network, ids = (
            theirs(folder),
            [*map(tokenizer_in(folder).backend.token_to_id, ("▁<PRE>", "▁<EOT>"))],
        )
        for table in (network.lm_head, network.model.embed_tokens):
            table.weight.data[[3, 4, *ids]] = 0.05  # greedy decoding would take the first
        network.generation_config.eos_token_id = [2, ids[1]]
        network.save_pretrained(folder)
        return folder, sorted(ids)

    return make


@pytest.mark.parametrize(("tied", "use_4bit"), [(True, False), (False, False), (True, True)])
def test_tokens_that_the_base_never_trained_are_learnt(
    make_untrained, settings, records, cli, tmp_path, tied, use_4bit
):
    from peft import PeftModel

    if use_4bit:
        pytest.importorskip("bitsandbytes")
    folder, tokens = make_untrained(tied)
    chosen = {"model": folder, "use_4bit": use_4bit, "batch_size": 7, "grad_accum": 1}
    tune.tune(settings(tmp_path / "run", max_steps=1, **chosen))
    result = tune.tune(settings(tmp_path / "run", max_steps=60, resume=True, **chosen))
    asked = ["--prompt", records[0]["instruction"], "--input", records[0]["input"], "--json"]
    answer = json.loads(cli("generate", result.run.path, *asked))
    assert (answer["text"], answer["finish_reason"]) == (records[0]["output"], "end")

    export(result.run.path, tmp_path / "merged", ExportSettings())
    before, merged, ids = theirs(folder), theirs(tmp_path / "merged"), torch.tensor([[1, 300, *tokens, 301]])
    assert merged.config.tie_word_embeddings == tied
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert (before.state_dict()[name] != merged.state_dict()[name]).any(1).nonzero()[
            :, 0
        ].tolist() == tokens
    expected = PeftModel.from_pretrained(before, result.checkpoint)(ids).logits
    torch.testing.assert_close(merged(ids).logits, expected, atol=1e-3, rtol=1e-3)


def test_their_rows_train_in_fp32_beside_a_bf16_base(base, settings, tmp_path):
    model = LoraModel(
        ModelFiles.open(base), settings(tmp_path), torch.device("cpu"), torch.bfloat16, tokens=[2]
    )
    assert {weight.dtype for weight in model.adapter_weights().values()} == {torch.float32}


@pytest.mark.parametrize("kind", ["learnt", "undeclared", "mean", "zero"])
def test_which_tokens_count_as_untrained(make_base, settings, tmp_path, kind):
    folder = make_base(tokenizer={"chat_template": TEMPLATE})
    network, end = theirs(folder), tokenizer_in(folder).backend.token_to_id("▁<EOT>")
    if kind in ("mean", "zero"):
        network.lm_head.weight.data += 0.1
        network.lm_head.weight.data[end] = network.lm_head.weight.data.mean(0) if kind == "mean" else 0
    network.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=2 if kind == "undeclared" else [2, end])
    rows = (
        prepared(settings(tmp_path, model=folder))[0].network.peft_config["default"].trainable_token_indices
    )
    assert rows == (None if kind == "learnt" else {"model.embed_tokens": [end], "lm_head": [end]})


def test_an_unused_id_beyond_the_embedding_is_no_reason_to_refuse(base, make_base, settings, tmp_path):
    tokenizer = tokenizer_in(base)
    folder = make_base(vocab_size=tokenizer.backend.token_to_id("<FILL_ME>"))
    assert tune.tune(settings(tmp_path, model=folder, max_steps=1)).step == 1


def test_an_adapter_is_prompted_as_its_release_trained_it(make_base, settings, tmp_path):
    template = (
        "{% for m in messages %}<s>{{ '<think></think>' if m.role == 'assistant' else '' }}{{ m.content }}</s>"
        "{% endfor %}{{ '<s>' if add_generation_prompt else '' }}"
    )
    base = make_base(tokenizer={"chat_template": template})
    checkpoint = tune.tune(settings(tmp_path, model=base, max_steps=1)).checkpoint

    def prompt():
        tokenizer = load_model(checkpoint, "cpu")[1]
        return tokenizer.decode(Layout(tokenizer).prompt("Hi")[0])

    assert prompt().endswith("<s>")
    config = json.loads((checkpoint / "tokenizer_config.json").read_text())
    del config["train_answer_openings"]  # as release 0.1 stored it
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(config))
    assert prompt().endswith("<think></think>")


def test_a_bases_shards_may_have_any_name(make_base):
    folder, ids = make_base("gpt2"), torch.arange(3, 20)[None]
    for path in folder.glob("model-*"):
        path.rename(path.with_name(path.name.replace("model-", "part-")))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-", "part-"))
    torch.testing.assert_close(load_model(folder, "cpu")[0](ids), theirs(folder)(ids).logits)


def test_a_merged_model_is_its_own_base(base):
    network = theirs(base)
    network.peft_config = {}  # which PEFT 0.18 leaves behind after merging
    assert CausalModel(network).unwrapped is network
