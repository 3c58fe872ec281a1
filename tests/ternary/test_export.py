import copy
import json
import os
import re
import shutil
import subprocess

import gguf
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.models import Transformer, ternary
from forge_lab.models.ternary import ternarize
from forge_lab.recipes import export
from forge_lab.recipes.generate import load_model
from forge_lab.recipes.qat import qat
from forge_lab.runs import Run
from forge_lab.settings import QatSettings

from support import contents, small_model

AWKWARD = "It's 12345 naïve  café\t😀 日本語\n\n    x=[1.5e-3]\\n \n"
CONTEXT, CHUNKS = 64, 24


@pytest.fixture(scope="module")
def runs(dense_run, shards, tmp_path_factory):
    found = {"dense": dense_run}
    for name in ("ternary", "sub_norms"):
        chosen = {"max_steps": 15, "batch_size": 4, "grad_accum": 1, "warmup_steps": 2, "val_examples": 4}
        chosen |= {"run_dir": tmp_path_factory.mktemp(name), "num_workers": 0, "device": "cpu"}
        settings = QatSettings(
            init=dense_run.path, data_dir=shards.path, sub_norms=name == "sub_norms", **chosen
        )
        found[name] = qat(settings).run
    return found


@pytest.fixture(scope="module")
def text(shards):
    return AWKWARD + shards.tokenizer.decode(next(shards.rows()).input_ids[:-1].tolist())[:6000].rstrip()


@pytest.fixture
def llama_cpp(tmp_path):
    """Runs one of its programs on a model and a text."""
    if not shutil.which("llama-perplexity") and not os.environ.get("CI"):
        pytest.skip("llama.cpp is not on PATH; conda-forge has it")

    def run(program, model, text, *flags):
        (tmp_path / "text.txt").write_text(text, "utf-8")
        command = [f"llama-{program}", "-m", model, "-f", tmp_path / "text.txt", "--no-escape", *flags]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@torch.no_grad()
def perplexity(logits_of, ids):
    """As llama.cpp measures it: on the second half of each chunk."""
    chunks = torch.tensor(ids[: CHUNKS * CONTEXT]).view(CHUNKS, CONTEXT)
    logits = logits_of(chunks)[:, CONTEXT // 2 : -1]
    return F.cross_entropy(logits.flatten(0, 1), chunks[:, CONTEXT // 2 + 1 :].flatten()).exp().item()


def saved_logits(path):
    """llama.cpp's log-probabilities. Its printed perplexity is lost at times, when it exits ahead of its logger."""
    context, size, chunks = np.fromfile(path, "<i4", 3, offset=8)
    row = np.dtype([("scale", "<f4"), ("lowest", "<f4"), ("steps", "<u2", size + size % 2)])
    rows = np.fromfile(path, row, offset=20 + 4 * context * chunks).reshape(chunks, -1, 1)
    scored = torch.tensor(rows["steps"][:, :, 0, :size] * rows["scale"] + rows["lowest"])
    return F.pad(scored, (0, 0, context // 2, 1))


def saved(model, tokenizer, folder):
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["dense", "ternary", "sub_norms"])
def test_transformers_runs_the_export_as_we_run_the_checkpoint(cli, runs, shards, text, tmp_path, name):
    assert "every tensor matches" in cli("export", runs[name].path, "--to", "hf", "--out", tmp_path)
    ids, peer = shards.tokenizer.encode(text), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ids
    ours = perplexity(Transformer.from_pretrained(runs[name].latest_checkpoint()), ids)
    assert ours < shards.vocab_size / 4
    assert perplexity(lambda chunks: peer(chunks).logits, ids) == pytest.approx(ours, rel=5e-4)
    halved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert perplexity(lambda chunks: halved(chunks).logits.float(), ids) == pytest.approx(ours, rel=5e-3)
    assert type(peer).__name__ == ("BitNetForCausalLM" if name == "sub_norms" else "LlamaForCausalLM")
    assert hasattr(peer.config, "quantization_config") == (name != "dense")

    prompt = ids[60:80]
    expected = peer.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, 20:].tolist()
    for model in (runs[name].path, tmp_path):
        printed = cli(
            "generate", model, "--prompt_ids", prompt, "--gen_length", 12, "--json", "--device", "cpu"
        )
        assert json.loads(printed)["tokens"] == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_loads_a_ternary_run_packed(runs, shards, text, device):
    model, _ = load_model(runs["sub_norms"].path, device)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    ids = shards.tokenizer.encode(text)
    expected = perplexity(Transformer.from_pretrained(runs["sub_norms"].latest_checkpoint()), ids)
    found = perplexity(lambda chunks: model(chunks.to(device)).float().cpu(), ids)
    assert found == pytest.approx(expected, rel=5e-4 if device == "cpu" else 0.02)  # a GPU computes in bf16


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("dense", "F16"),
        ("ternary", "TQ2_0"),
        ("ternary", "TQ1_0"),
        ("ternary", "F16"),
        ("sub_norms", "TQ2_0"),
    ],
)
def test_llama_cpp_gives_our_ids_and_our_perplexity(cli, llama_cpp, runs, shards, text, tmp_path, name, kind):
    out, ids = tmp_path / "model.gguf", shards.tokenizer.encode(text)
    cli("export", runs[name].path, "--to", "gguf", "--gguf_type", kind, "--out", out)
    assert json.loads(llama_cpp("tokenize", out, text, "--ids")) == ids
    # In passes of 16 tokens: for longer ones it would unpack the weights for BLAS, and skip its ternary kernels.
    flags = ["-c", CONTEXT, "-b", CONTEXT, "-ub", 16, "--chunks", CHUNKS, "-t", 1]
    llama_cpp("perplexity", out, text, *flags, "--save-all-logits", tmp_path / "logits")
    theirs, model = (
        saved_logits(tmp_path / "logits"),
        Transformer.from_pretrained(runs[name].latest_checkpoint()),
    )
    assert perplexity(lambda _: theirs, ids) == pytest.approx(perplexity(model, ids), rel=0.005)
    ours = model(torch.tensor(ids[: CHUNKS * CONTEXT]).view(CHUNKS, CONTEXT)).log_softmax(-1)
    assert (ours.exp() * (ours - theirs))[:, CONTEXT // 2 : -1].sum(
        -1
    ).mean() < 1e-3  # KL, where no errors cancel
    layers = [tensor for tensor in gguf.GGUFReader(out).tensors if re.match(r"blk(?!.*norm)", tensor.name)]
    assert {tensor.tensor_type.name for tensor in layers} == {kind}
    assert kind == "F16" or all(2 * tensor.n_elements / tensor.n_bytes > 7.5 for tensor in layers)


def test_llama_cpp_gives_smollm2s_ids_with_a_padded_untied_head(cli, hub, llama_cpp, text, tmp_path):
    whole = Tokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M"))
    definition = json.loads(whole.backend.to_str())
    bpe = definition["model"]  # its first tokens only: the gguf package takes long to read them all
    bpe["vocab"] = {token: number for token, number in bpe["vocab"].items() if number < 2000}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()]
    tokenizer = Tokenizer(json.dumps(definition), whole.config)
    model = small_model(vocab_size=tokenizer.vocab_size + 5, tie_word_embeddings=False)
    cli("export", saved(model, tokenizer, tmp_path / "model"), "--to", "gguf", "--out", tmp_path / "m.gguf")
    assert json.loads(llama_cpp("tokenize", tmp_path / "m.gguf", text, "--ids")) == tokenizer.encode(text)
    assert "output.weight" in [tensor.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors]


@pytest.mark.parametrize("tied", [True, False])
def test_a_gguf_has_the_rows_that_an_adapter_trained(cli, shards, tmp_path, tied):
    base = saved(small_model(tie_word_embeddings=tied), shards.tokenizer, tmp_path / "base")
    rows = {name: [7] for name in ("embed_tokens", "lm_head")[: 2 - tied]}
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=rows)
    adapter = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in adapter.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data.fill_(0.5)
    adapter.save_pretrained(tmp_path / "adapter")
    cli("export", tmp_path / "adapter", "--to", "gguf", "--out", tmp_path / "m.gguf")
    tensors = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    tables = [tensor.data for tensor in tensors if tensor.name in ("token_embd.weight", "output.weight")]
    assert [np.flatnonzero((table == 0.5).all(1)).tolist() for table in tables] == [[7]] * len(rows)


def with_value(value):
    model = small_model()
    model.lm_head.weight.data[0, 0] = value
    return model


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (
            lambda: ternarize(small_model()),
            "--to gguf",
            "blocks of 256, and this model's widths are 32 and 64",
        ),
        (small_model, "--to gguf --gguf_type tq1_0", "this model is dense"),
        (small_model, "--to hf --gguf_type F16", "are for `--to gguf`"),
        (lambda: small_model(vocab_size=300), "--to gguf", "The tokenizer has 400 ids"),
        (lambda: small_model(mask_token_id=2), "--to gguf", "diffusion"),
        (lambda: ternarize(small_model(intermediate_size=30)), "--to hf", "multiples of 4"),
        (lambda: with_value(torch.nan), "--to hf", "is not finite"),
        (lambda: with_value(1e6), "--to gguf", "too large for GGUF's fp16"),
        (
            lambda: ternarize(small_model(tie_word_embeddings=False), sub_norms=True),
            "--to gguf --gguf_type F16",
            "a head of its own",
        ),
    ],
)
def test_what_the_target_cannot_hold_is_refused_and_nothing_is_left(
    cli, shards, tmp_path, make, flags, message
):
    folder = saved(make(), shards.tokenizer, tmp_path / "model")
    assert message in cli("export", folder, *flags.split(), "--out", tmp_path / "out", status=1)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_tokenizer_that_llama_cpp_would_read_differently_is_refused(cli, shards, tmp_path):
    arguments = [
        "export",
        saved(small_model(), None, tmp_path / "model"),
        "--to",
        "gguf",
        "--out",
        tmp_path / "out",
    ]
    assert "needs a tokenizer" in cli(*arguments, status=1)
    definition = json.loads(shards.tokenizer.backend.to_str())
    definition["pre_tokenizer"]["add_prefix_space"] = True
    Tokenizer(json.dumps(definition), shards.tokenizer.config).save_pretrained(tmp_path / "model")
    assert "would give other ids" in cli(*arguments, status=1)


@pytest.mark.parametrize("target", ["hf", "gguf"])
def test_an_export_replaces_nothing(cli, runs, target):
    run = runs["ternary"]
    before = contents(run.path)
    for out in (run.path, Run(run.path).log_path):
        assert "replaces nothing" in cli("export", run.path, "--to", target, "--out", out, status=1)
    assert contents(run.path) == before


@pytest.mark.parametrize("target", ["hf", "gguf"])
def test_nor_through_a_link_nor_what_appears_while_it_is_written(
    cli, dense_run, tmp_path, monkeypatch, target
):
    out = tmp_path / "out"
    theirs = out / "config.json" if target == "hf" else out

    def write_theirs(*_):
        theirs.parent.mkdir(exist_ok=True)
        theirs.write_text("theirs")

    monkeypatch.setattr(export, "_check_logits", write_theirs)
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "loop").symlink_to("loop")
    for name, cause in {
        "out": "replaces nothing",
        "link": "replaces nothing",
        "loop": "symbolic links",
    }.items():
        message = cli("export", dense_run.path, "--to", target, "--out", tmp_path / name, status=1)
        assert cause in message
    assert theirs.read_text() == "theirs" and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_an_export_among_checkpoints_is_refused_however_it_is_named(
    cli, dense_run, tmp_path, monkeypatch, elsewhere
):
    run = Run(shutil.copytree(dense_run.path, tmp_path / "run"))
    if elsewhere:  # the checkpoints are on another disk
        run.checkpoints_dir.symlink_to(run.checkpoints_dir.rename(tmp_path / "disk"))
    (tmp_path / "link").symlink_to(checkpoint := run.latest_checkpoint())
    monkeypatch.chdir(checkpoint)
    future = run.checkpoints_dir / "step_00000900"
    for out in ("hf", checkpoint / "a" / "hf", tmp_path / "link" / "hf", future, future / "hf"):
        assert "among a run's checkpoints" in cli("export", run.path, "--out", out, status=1)
    cli("export", run.path, "--out", run.path / "exports" / "checkpoints" / "hf")


def test_a_new_export_gets_the_first_free_name(tmp_path):
    for name in ("m.gguf", "m-2.gguf", "qwen2.5"):
        (tmp_path / name).symlink_to("nowhere")
    found = [export.unused_name(tmp_path / name).name for name in ("m", "m.gguf", "qwen2.5")]
    assert found == ["m", "m-3.gguf", "qwen2.5-2"]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONG = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("phi3", {"rope_theta": 5e4, "partial_rotary_factor": 0.5, "rope_scaling": LONG}),
        ("gpt_neox", {"rotary_emb_base": 5e4, "rotary_pct": 0.5}),
        ("gemma3_text", {"rope_theta": 5e4, "rope_local_base_freq": 700.0, "rope_scaling": YARN}),
    ],
)
def test_rope_is_exported_as_transformers_4_spells_it(cli, tmp_path, family, published):
    shape = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": None}
    if family == "gemma3_text":
        shape["layer_types"] = ["sliding_attention", "full_attention"]
    config = AutoConfig.for_model(family, **shape, **copy.deepcopy(published))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    cli("export", tmp_path / "model", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text()).items() >= published.items()
    assert AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == config.rope_parameters


@pytest.mark.parametrize("target", ["hf", "gguf"])
def test_an_export_that_reads_back_wrong_is_not_kept(cli, runs, tmp_path, monkeypatch, target):
    pack_codes, quantize = ternary.pack_codes, gguf.quantize
    monkeypatch.setattr(ternary, "pack_codes", lambda codes: pack_codes(-codes))
    monkeypatch.setattr(gguf, "quantize", lambda values, kind: quantize(-values, kind))
    message = cli("export", runs["ternary"].path, "--to", target, "--out", tmp_path / "out", status=1)
    assert "differs from the model" in message and not list(tmp_path.iterdir())


def test_an_empty_working_directory_is_filled_not_replaced(cli, dense_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat().st_ino
    cli("export", dense_run.path, "--to", "hf", "--out", ".")
    assert tmp_path.stat().st_ino == before
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
