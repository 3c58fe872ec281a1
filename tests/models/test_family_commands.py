"""Each family through the commands, judged by transformers and llama.cpp."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from tiny_families import roughened, save_family, train_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.models import RopeScaling, Transformer, gguf_file
from forge_lab.models.ternary import ternarize
from forge_lab.recipes.export import export
from forge_lab.settings import ExportSettings

from support import edit_json, small_model, write_jsonl

AWKWARD = "It's I'LL 1234567 naïve  café\t😀 日本語\n\n    x=[1.5e-3]\\n <0x41> \n"
TOKENIZERS = {"llama3": "llama3", "qwen2": "qwen", "qwen3": "qwen", "mistral": "mistral", "bitnet": "llama3"}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|turn_over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHORT = (
    "--max_steps 2 --batch_size 2 --grad_accum 1 --val_examples 2 --num_workers 0 --device cpu --context 64"
)


@pytest.fixture(autouse=True)
def eager():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def text(shards):
    return AWKWARD + shards.tokenizer.decode(next(shards.rows()).input_ids[:-1].tolist())[:6000].rstrip()


@pytest.fixture
def llama_cpp(program, tmp_path):
    """Runs one of its programs on a model and a text."""

    def run(name, model, text, *flags):
        (tmp_path / "prompt.txt").write_text(text, "utf-8")
        command = [
            program(f"llama-{name}"),
            "-m",
            model,
            "-f",
            tmp_path / "prompt.txt",
            "--no-escape",
            *flags,
        ]
        result = subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def family_folder(name, folder, text, **changes):
    save_family(name, folder, vocab_size=416, **changes)  # more rows than ids, as Qwen has
    train_tokenizer(TOKENIZERS[name], text).save_pretrained(folder)
    return folder


def llama_cpp_log_probabilities(path):
    """From `llama-perplexity --save-all-logits`: the ids, and the scores of each chunk's second half."""
    context, size, chunks = np.fromfile(path, "<i4", 3, offset=8)
    ids = np.fromfile(path, "<i4", context * chunks, offset=20).reshape(chunks, context)
    row = np.dtype([("scale", "<f4"), ("lowest", "<f4"), ("steps", "<u2", size + size % 2)])
    rows = np.fromfile(path, row, offset=20 + 4 * context * chunks).reshape(chunks, -1, 1)
    return torch.tensor(ids).long(), torch.tensor(
        rows["steps"][:, :, 0, :size] * rows["scale"] + rows["lowest"]
    )


@pytest.mark.parametrize("name", TOKENIZERS)
@torch.no_grad()
def test_a_family_goes_through_pretrain_qat_generate_and_export(cli, name, text, tmp_path):
    base = family_folder(name, tmp_path / "base", text)
    source = write_jsonl(
        tmp_path / "text.jsonl", [{"text": text[at : at + 600]} for at in range(0, 6000, 600)]
    )
    cli("convert", source, "--tokenizer", base, "--out", tmp_path / "shards", "--val_fraction", 0.2)
    prompt = [1, 300, 310, 320]
    for command in ("pretrain", "qat"):
        run, out = tmp_path / command, tmp_path / f"{command}_hf"
        with torch.enable_grad():
            cli(command, "--init", base, "--data_dir", tmp_path / "shards", "--run_dir", run, *SHORT.split())
        cli("export", run, "--to", "hf", "--out", out)
        peer = AutoModelForCausalLM.from_pretrained(out)
        assert peer.config.model_type == json.loads((base / "config.json").read_text())["model_type"]
        assert (
            AutoTokenizer.from_pretrained(out)(text).input_ids
            == AutoTokenizer.from_pretrained(base)(text).input_ids
        )
        expected = peer.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, 4:].tolist()
        printed = cli("generate", run, "--prompt_ids", prompt, "--gen_length", 6, "--json", "--device", "cpu")
        assert json.loads(printed)["tokens"] == expected
    if name == "bitnet":  # its trained sub-norms are kept, not set anew
        norms = (
            Transformer.from_pretrained(folder).model.layers[0].mlp.ffn_sub_norm.weight
            for folder in (base, out)
        )
        torch.testing.assert_close(*norms, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama3", "F16"),
        ("llama3", "Q8_0"),
        ("qwen2", "F16"),
        ("qwen3", "Q8_0"),
        ("qwen3", "TQ2_0"),
        ("mistral", "F16"),
    ],
)
@torch.no_grad()
def test_llama_cpp_gives_a_familys_ids_and_logits(cli, llama_cpp, name, kind, text, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128} if kind == "TQ2_0" else {}
    folder, out = family_folder(name, tmp_path / "model", text, **wide), tmp_path / "model.gguf"
    model = Transformer.from_pretrained(folder)
    if wide:
        ternarize(model).save_pretrained(folder)
    cli("export", folder, "--to", "gguf", "--gguf_type", kind, "--out", out)
    assert (
        json.loads(llama_cpp("tokenize", out, text, "--ids"))
        == AutoTokenizer.from_pretrained(folder)(text).input_ids
    )
    flags = ["-c", 64, "-b", 64, "-ub", 16, "--chunks", 4, "-t", 1, "--save-all-logits", tmp_path / "logits"]
    llama_cpp("perplexity", out, text, *flags)
    ids, theirs = llama_cpp_log_probabilities(tmp_path / "logits")
    if name in ("llama3", "mistral"):
        ids[:, 0] = 1  # it begins each chunk with the begin token
    ours = model(ids).log_softmax(-1)[:, 32:-1]
    assert (ours.exp() * (ours - theirs)).sum(-1).mean() < (1e-5 if kind == "F16" else 2e-3)  # the KL
    assert gguf.GGUFReader(out).tensors[-2].tensor_type.name in (kind, "F32")


def exported(cli, tokenizer, tmp_path, status=0, model=None):
    (model or small_model()).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return cli("export", tmp_path / "model", "--to", "gguf", "--out", tmp_path / "m.gguf", status=status)


@pytest.mark.parametrize("kind", ["llama2", "mistral", "llama3", "qwen"])
def test_llama_cpp_gives_a_chats_ids_and_named_templates_are_kept(cli, llama_cpp, kind, text, tmp_path):
    tokenizer = train_tokenizer(kind, text)
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "TOOLS" + TEMPLATE}
    exported(cli, tokenizer, tmp_path)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": AWKWARD}], tokenize=False)
    found = json.loads(llama_cpp("tokenize", tmp_path / "m.gguf", chat, "--ids", "--no-bos"))
    assert found == tokenizer(chat, add_special_tokens=False).input_ids
    assert (
        json.loads(llama_cpp("tokenize", tmp_path / "m.gguf", f" {text}", "--ids"))
        == tokenizer(f" {text}").input_ids
    )
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert fields["tokenizer.chat_template.tool_use"].contents() == "TOOLS" + TEMPLATE


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("qwen", lambda saved: saved["added_tokens"][3].update(lstrip=True), "sets lstrip on <|turn|>"),
        ("mistral", lambda saved: saved["added_tokens"][3].update(rstrip=True), "sets rstrip on <|turn|>"),
        ("qwen", lambda saved: saved.update(normalizer={"type": "Lowercase"}), "normalises text"),
        ("qwen", lambda saved: saved["model"].update(ignore_merges=True), "does not split text as"),
        ("mistral", lambda saved: saved["model"].update(byte_fallback=False), "256 byte tokens"),
        ("mistral", lambda saved: saved["model"]["merges"].pop(), "has no merge that completes"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_wrongly_is_refused(cli, kind, change, message, text, tmp_path):
    definition = json.loads(train_tokenizer(kind, text).backend_tokenizer.to_str())
    change(definition)
    assert message in exported(
        cli, Tokenizer(json.dumps(definition), {"eos_token": "</s>"}), tmp_path, status=1
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu2", "sub_norms": True, "ternary": "latent"}, "silently run it with SiLU"),
        ({"sliding_window": 8}, "ignores sliding_window"),
        ({"qk_norm": True, "qkv_bias": True}, "both qkv_bias and qk_norm"),
        ({"qk_norm": True, "rope_scaling": RopeScaling(8.0, 1.0, 4.0, 16)}, "no llama3 rope_scaling"),
        ({"qkv_bias": True, "head_size": 16}, "must add up to hidden_size"),
        ({"eos_token_id": [0, 1, 2, 3]}, "holds three end tokens"),
    ],
)
def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(cli, shards, changes, message, tmp_path):
    assert message in exported(cli, shards.tokenizer, tmp_path, status=1, model=small_model(**changes))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_right_tensors_under_a_wrong_config_are_caught_by_their_logits(
    cli, shards, tmp_path, monkeypatch
):
    add = gguf.GGUFWriter.add_float32
    monkeypatch.setattr(
        gguf_file.gguf.GGUFWriter, "add_float32", lambda self, key, value: add(self, key, 2.0)
    )
    assert "logits differ" in exported(
        cli, shards.tokenizer, tmp_path, status=1, model=roughened(small_model())
    )
    save = Transformer.save_pretrained

    def save_wrongly(model, folder):
        save(model, folder)
        if model.config.vocab_size == 400:  # the export itself
            edit_json(folder / "config.json", rope_theta=2.0)

    monkeypatch.setattr(Transformer, "save_pretrained", save_wrongly)
    assert "logits differ" in cli("export", tmp_path / "model", "--out", tmp_path / "hf", status=1)


@pytest.mark.parametrize("feature", [{"qkv_bias": True}, {"qk_norm": True}, {"family": "mistral"}])
def test_a_family_with_our_own_tokenizer_gets_our_ids_or_a_warning(shards, text, feature, tmp_path, caplog):
    small_model(**feature).save_pretrained(tmp_path / "model")
    shards.tokenizer.save_pretrained(tmp_path / "model")
    out = export(tmp_path / "model", tmp_path / "hf", ExportSettings()).path
    ids = shards.tokenizer.encode(text)
    assert PreTrainedTokenizerFast.from_pretrained(out)(text).input_ids == ids
    assert ("other ids than in training" in caplog.text) == (
        AutoTokenizer.from_pretrained(out)(text).input_ids != ids
    )


def test_all_three_runtimes_stop_at_the_end_token_that_training_taught(cli, llama_cpp, text, tmp_path):
    """As with Qwen2.5's base models, the template ends a turn with a token that the config does not list."""
    base, run, tokenizer = tmp_path / "base", tmp_path / "run", train_tokenizer("qwen", text)
    save_family("qwen3", base)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(base)
    records = [{"instruction": f"Say {number}", "output": "yes"} for number in range(20)]
    cli(
        "convert",
        write_jsonl(tmp_path / "qa.jsonl", records),
        "--tokenizer",
        base,
        "--out",
        tmp_path / "shards",
    )
    flags = [*SHORT.split()[2:], "--max_steps", 40, "--max_lr", 0.01, "--warmup_steps", 2]
    cli("pretrain", "--init", base, "--data_dir", tmp_path / "shards", "--run_dir", run, *flags)
    [checkpoint] = (run / "checkpoints").iterdir()
    older = shutil.copytree(
        checkpoint, tmp_path / "older", ignore=shutil.ignore_patterns("generation_*", "training_*")
    )
    cli("export", older, "--to", "hf", "--out", tmp_path / "hf")
    cli("export", run, "--to", "gguf", "--out", tmp_path / "m.gguf")

    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Say 3"}], tokenize=False, add_generation_prompt=True
    )
    prompt, expected = tokenizer(chat).input_ids, tokenizer("yes<|turn_over|>").input_ids
    assert (
        json.loads(cli("generate", run, "--prompt_ids", prompt, "--json", "--device", "cpu"))["tokens"]
        == expected
    )
    for folder in (checkpoint, tmp_path / "hf"):
        written = AutoModelForCausalLM.from_pretrained(folder).generate(
            torch.tensor([prompt]), max_new_tokens=20
        )
        assert written[0, len(prompt) :].tolist() == expected
    (tmp_path / "chat.txt").write_text(chat)
    flags = ["-bf", tmp_path / "chat.txt", "-no-cnv", "--no-display-prompt", "--temp", 0, "-n", 20, "-t", 1]
    # Its printed text is cut short at times, when it exits ahead of its logger, so read the ids that it saves.
    session = tmp_path / "session"
    llama_cpp(
        "completion", tmp_path / "m.gguf", chat, *flags, "--prompt-cache", session, "--prompt-cache-all"
    )
    [count] = np.fromfile(session, "<i4", 1, offset=8)
    saved = np.fromfile(session, "<i4", count, offset=12).tolist()
    assert saved == prompt + expected[:-1]  # it stops at the end token, without reading it
