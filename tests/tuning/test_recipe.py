import json
import math
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from forge_lab import presets
from forge_lab.errors import ForgeError
from forge_lab.recipes import pretrain, tune
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.settings import PretrainSettings, TuneSettings

from support import contents, edit_json, losses, small_model, write_jsonl

OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def served(monkeypatch, tmp_path):
    """Stands in for the Hub: a name leads to folders, one for each commit. Any other name is unreachable."""
    commits = {}

    def download(name, revision=None, allow_patterns=(), **_):
        if name not in commits:
            raise OSError("no route")
        number = int(revision.removeprefix("commit")) if revision else len(commits[name]) - 1
        snapshot = tmp_path / "cache" / name / f"commit{number}"
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in commits[name][number].iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return commits


def test_a_tiny_data_set_gets_forty_steps_and_more_epochs_plan_the_cosine_again(base, dataset, tmp_path, cli):
    assert "Finished at step 40" in cli("tune", "--run_dir", tmp_path, "--model", base, "--dataset", dataset)
    run = Run(tmp_path)

    def cosine(warmup, length):
        shares = [
            (1 + math.cos(math.pi * step / (length - warmup))) / 2 for step in range(length - warmup + 1)
        ]
        return [4.5e-3 * step / warmup for step in range(1, warmup)] + [4.5e-4 + 4.05e-3 * s for s in shares]

    assert [row["lr"] for row in run.rows("loss")] == pytest.approx(cosine(4, 40))
    assert losses(run.path)[40] < losses(run.path)[1] / 2
    assert run.record()["settings"]["context"] == 1024
    assert "Finished at step 48" in cli("tune", "--run_dir", tmp_path, "--resume", "--epochs", 12)
    assert [row["lr"] for row in run.rows("loss")][40:] == pytest.approx(cosine(5, 48)[40:])


@pytest.mark.parametrize(
    ("count", "given", "expected"),
    [
        (12, {}, (2, 1, 42)),
        (12, {"epochs": 3}, (2, 1, 18)),
        (48, {}, (2, 1, 72)),
        (200, {}, (2, 4, 75)),
        (800, {}, (2, 8, 150)),
        (800, {"batch_size": 8}, (8, 2, 150)),
        (48, {"batch_size": 8}, (8, 1, 42)),
        (48, {"grad_accum": 8}, (2, 8, 42)),
    ],
)
def test_a_step_and_a_run_suit_the_data(base, tmp_path, count, given, expected):
    records = [{"instruction": str(number), "output": "x"} for number in range(count)]
    dataset = write_jsonl(tmp_path / "a.jsonl", records)
    chosen = tune.resolve(
        TuneSettings(run_dir=tmp_path / "run", model=base, dataset=dataset, val_fraction=0, **given)
    )
    chosen = tune.schedule(chosen, tune.load_data(chosen))
    assert (chosen.batch_size, chosen.grad_accum, chosen.max_steps) == expected
    assert tune.resolve(chosen) == chosen


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("preset", presets.TUNE)
def test_a_preset_chooses_only_a_size(base, tmp_path, preset, full):
    given = TuneSettings(run_dir=tmp_path / "run", model=base, full=full)
    command, notebook = tune.resolve(given), tune.resolve(given, Workspace(tmp_path, preset))
    differing = {name for name, value in command if getattr(notebook, name) != value}
    assert differing <= {"max_steps", "grad_accum", "val_every", "val_examples", "compile"}


@pytest.mark.parametrize(
    ("given", "expected"), [({"extra_steps": None}, 100), ({"epochs": 5}, 20), ({"max_steps": 5}, 5)]
)
def test_a_presets_length_gives_way_to_the_users(base, dataset, tmp_path, given, expected):
    chosen = TuneSettings(model=base, dataset=dataset, run_name="a", **given)
    chosen = tune.resolve(chosen, Workspace(tmp_path, "cpu"))
    chosen = tune.schedule(chosen, tune.load_data(chosen))
    assert (chosen.max_steps, chosen.schedule_steps, chosen.run_dir.name) == (expected, None, "a_lora")


def test_the_tuned_model_answers_alone_and_in_batches_and_its_base_cannot(tuned, base, records):
    prompts = [(record["instruction"], record["input"]) for record in records]
    model = tune.answerer(tuned.run.path, "cpu")
    assert model.answers(prompts, batch_size=4) == [record["output"] for record in records]
    assert model(*prompts[1]) == records[1]["output"]
    untuned = tune.answerer(base, "cpu", gen_length=6)
    assert untuned.answers(prompts[:3]) == [untuned(*prompt) for prompt in prompts[:3]]
    assert not untuned(*prompts[0]).startswith("hip")
    endless = ("Port to HIP.", "x; " * 2000)
    assert model.answers([endless, prompts[0]]) == ["", records[0]["output"]]
    with pytest.raises(ForgeError, match="has room for 1,023"):
        model(*endless)


def test_a_model_in_training_answers_as_its_base_with_the_adapter_off(tuned, base, records):
    chosen = tune.resolve(TuneSettings(run_dir=tuned.run.path, resume=True, device="cpu"))
    data, prompt = tune.load_data(chosen), (records[0]["instruction"], records[0]["input"])
    model = tune.build_model(chosen, data)
    model.load_weights(tuned.checkpoint)
    trained = model.count_trained()
    before = tune.Answerer(model, data.tokenizer, 6, untuned=True)(*prompt)
    assert before == tune.answerer(base, "cpu", gen_length=6)(*prompt)
    assert tune.Answerer(model, data.tokenizer)(*prompt) == records[0]["output"]
    assert model.count_trained() == trained


def test_generate_takes_the_run_and_its_export(tuned, records, cli, tmp_path):
    record, run = records[2], tuned.run.path
    asked = ["--prompt", record["instruction"], "--input", record["input"]]
    cli("export", run, "--out", tmp_path / "merged")
    for source in (run, tuned.checkpoint, tmp_path / "merged"):
        assert cli("generate", source, *asked) == record["output"] + "\n"
    text = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Output:\n".format(**record)
    result = json.loads(cli("generate", run, "--prompt", text, "--json"))
    assert (result["text"], result["finish_reason"], result["tokens"][-1]) == (record["output"], "end", 2)
    hole = ["--prompt", "a", "--suffix", "b", "--gen_length", 4]
    assert cli("generate", run, *hole) == cli("generate", tmp_path / "merged", *hole)


def test_another_architecture_generates_as_in_transformers_without_its_stored_penalty(make_base, cli):
    from transformers import AutoModelForCausalLM

    folder = make_base("gpt2")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12)[0, 3:].tolist()
    edit_json(folder / "generation_config.json", repetition_penalty=5.0, do_sample=True)

    def tokens(*flags):
        return json.loads(cli("generate", folder, "--prompt_ids", "5,6,7", "--json", *flags))["tokens"]

    assert tokens("--gen_length", 12) == expected and len(set(expected)) < 12
    drawn = [tokens("--gen_length", 5, "--temperature", 1, "--seed", seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert tokens("--gen_length", 0) == []


def test_a_base_may_move_but_not_change(make_base, settings, tmp_path, cli):
    first = shutil.copytree(make_base(), tmp_path / "first")
    run = tune.tune(settings(tmp_path / "run", model=first, max_steps=1)).run.path
    moved, before = first.rename(tmp_path / "moved"), contents(run)
    again = ["tune", "--run_dir", run, "--extra_steps", 1]
    assert "If the base has moved" in cli(*again, status=1)
    assert "other weights" in cli(*again, "--model", make_base(seed=1), status=1)
    assert contents(run) == before
    assert "Finished at step 2" in cli(*again, "--model", moved)
    cli("generate", run / "checkpoints" / "step_00000001", "--prompt", "a", "--gen_length", 1)
    shutil.copytree(make_base(seed=1), moved, dirs_exist_ok=True)
    assert "other weights" in cli("generate", run, "--prompt", "a", status=1)


def test_a_run_keeps_the_commit_that_it_began_with_and_fetches_one_kind_of_weights(
    served, base, make_base, settings, tmp_path
):
    both = shutil.copytree(base, tmp_path / "both")
    (both / "pytorch_model-00001-of-00001.bin").write_bytes(b"the same weights again")
    name = "codellama/CodeLlama-7b-hf"
    served[name] = [both]
    tune.tune(settings(tmp_path / "run", model=name, max_steps=1))
    served[name].append(make_base(seed=1))
    result = tune.tune(settings(tmp_path / "run", model=name, extra_steps=1))
    config = json.loads((result.checkpoint / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (name, "commit0")
    assert not list((tmp_path / "cache").rglob("*.bin"))


@pytest.mark.parametrize(("gb", "expected"), [(16, (True, True)), (24, (False, True)), (192, (False, False))])
def test_the_gpu_preset_fits_its_model_to_the_card(
    served, make_base, dataset, tmp_path, monkeypatch, gb, expected
):
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    folder = make_base("qwen2", num_key_value_heads=2, tokenizer={"chat_template": template})
    served["Qwen/Qwen2.5-Coder-7B-Instruct"] = [folder]
    with monkeypatch.context() as card:
        card.setattr(tune.hardware, "pick_device", lambda _: torch.device("cuda"))
        card.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gb * 2**30))
        chosen = tune.resolve(TuneSettings(dataset=dataset, device="cpu"), Workspace(tmp_path, "gpu"))
    assert (chosen.use_4bit, chosen.grad_checkpoint) == expected
    if gb == 16:
        pytest.importorskip("bitsandbytes")
        result = tune.tune(chosen.replace(max_steps=3, max_lr=2e-4, min_lr=0, val_fraction=0.3))
        assert result.val_loss < result.run.rows("val_loss")[0]["val_loss"]
        assert tune.answerer(result.run.path, "cpu", gen_length=2)("Port to HIP.", "x")


def test_no_toy_stands_in_for_a_default_base_that_cannot_be_fetched(served, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = cli("tune", "--run_dir", "run", "--device", "cpu", status=1)
    assert "SmolLM2-135M, cannot be fetched" in message and "set model" in message
    with pytest.raises(ForgeError, match=r"Qwen.*cannot be fetched"):
        tune.resolve(TuneSettings(device="cpu"), Workspace(tmp_path, "gpu"))
    assert not list(tmp_path.iterdir())


def test_under_smoke_notebook_04s_model_is_tuned_and_outlives_its_run(served, shards, dataset, tmp_path):
    workspace = Workspace(tmp_path / "work", "smoke")
    small = {"data_dir": shards.path, "max_steps": 1, "context": 16, "val_examples": 8, "num_workers": 0}
    own = pretrain.pretrain(pretrain.resolve(PretrainSettings(device="cpu", **small), workspace))
    chosen = tune.resolve(TuneSettings(dataset=dataset, max_steps=1, device="cpu"), workspace)
    assert chosen.model == str(own.run.path)
    tune.tune(chosen)
    shutil.rmtree(own.run.path)
    run = chosen.run_dir.rename(tmp_path / "elsewhere")
    tune.tune(TuneSettings(run_dir=run, extra_steps=1, device="cpu"))
    assert list(losses(run)) == [1, 2]
    with pytest.raises(
        ForgeError, match="fetching it from the Hub failed"
    ):  # a named model is never replaced
        tune.resolve(TuneSettings(model="owner/model"), workspace)


def test_under_smoke_with_no_notebook_04_a_small_base_is_pretrained_once(
    served, shards, tmp_path, monkeypatch
):
    monkeypatch.setitem(presets.PRETRAIN["smoke"], "max_steps", 1)
    workspace = Workspace(tmp_path, "smoke")
    shutil.copytree(shards.path, workspace.shards_dir)
    chosen = tune.resolve(TuneSettings(device="cpu"), workspace)
    made = contents(Run(chosen.model).checkpoints_dir)
    assert made and chosen.context == 1024 and not workspace.run_dir(pretrain.RUN_NAME).exists()
    assert tune.resolve(TuneSettings(device="cpu"), workspace) == chosen
    assert contents(Run(chosen.model).checkpoints_dir) == made


def test_a_models_own_code_runs_only_when_each_command_asks(base, dataset, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark, run = shutil.copytree(base, tmp_path / "own"), tmp_path / "ran", tmp_path / "run"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    first = ["tune", "--run_dir", run, "--model", folder, "--dataset", dataset, "--max_steps", 1]
    assert "set trust_remote_code" in cli(*first, status=1) and not mark.exists()
    cli(*first, "--trust_remote_code")
    assert mark.exists()
    for command in (
        ["generate", run, "--prompt", "a", "--gen_length", 1],
        ["export", run, "--out", tmp_path / "merged"],
        ["tune", "--run_dir", run, "--extra_steps", 1],
    ):
        assert "set trust_remote_code" in cli(*command, status=1)
        cli(*command, "--trust_remote_code")


def test_a_base_that_would_not_fit_in_main_memory_is_refused(settings, base, tmp_path, monkeypatch):
    stored = sum(path.stat().st_size for path in base.glob("*.safetensors"))  # bf16, and a CPU takes fp32
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1.5 * stored))
    with pytest.raises(ForgeError, match="Tune it with use_4bit"):
        tune.tune(settings(tmp_path))


def test_a_tuning_run_exports_to_gguf_if_its_base_is_a_plain_llama(shards, settings, tmp_path, cli):
    from gguf import GGUFReader

    small_model(max_position_embeddings=256, eos_token_id=shards.tokenizer.eos_id).save_pretrained(
        tmp_path / "base"
    )
    shards.tokenizer.save_pretrained(tmp_path / "base")
    run = tune.tune(settings(tmp_path / "run", model=tmp_path / "base", epochs=1)).run.path
    cli("export", run, "--to", "gguf", "--out", tmp_path / "tuned.gguf")
    cli("export", tmp_path / "base", "--to", "gguf", "--out", tmp_path / "base.gguf")
    pairs = zip(*(GGUFReader(tmp_path / f"{name}.gguf").tensors for name in ("base", "tuned")), strict=True)
    changed = {one.name.split(".")[-2] for one, other in pairs if (one.data != other.data).any()}
    assert changed == {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"}


def test_mistakes_get_one_message(tuned, base, dataset, tmp_path, cli):
    (text := tmp_path / "plain.txt").write_text("no instruction here")
    (empty := tmp_path / "empty.jsonl").touch()
    torn = shutil.copytree(base, tmp_path / "torn")
    next(torn.glob("*.safetensors")).write_bytes(b"short")
    for model, data, message in [
        (base, text, "holds plain text"),
        (base, empty, "holds no example"),
        (base, tmp_path / "absent.jsonl", "is not a file or a folder"),
        (tmp_path / "absent", dataset, "is not a folder"),
        (torn, dataset, "Cannot read"),
    ]:
        assert message in cli(
            "tune", "--run_dir", tmp_path / "run", "--model", model, "--dataset", data, status=1
        )
    continued = ("tune", "--run_dir", tmp_path / "run", "--model", tuned.run.path, "--dataset", dataset)
    assert "is an adapter. Merge it" in cli(*continued, "--full", status=1)
    assert "lora_rank: was 16, now 4" in cli(*continued, "--lora_rank", 4, status=1)
    assert not (tmp_path / "run").exists()
