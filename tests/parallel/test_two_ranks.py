"""Every trainer on two real processes over gloo, against the same command in one."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration, MixtralConfig, MixtralForCausalLM

from forge_lab.cli import main
from forge_lab.data.examples import SyntheticExamples
from forge_lab.hardware.processes import Group
from forge_lab.recipes.convert import convert
from forge_lab.runs import Run
from forge_lab.settings import ConvertSettings
from forge_lab.training.loop import RankSlice

from support import SHARDS_ON_CPU, losses, overriding, small_model, torchrun, write_jsonl

COMMON = (
    "--device cpu --max_steps 6 --batch_size 2 --grad_accum 2 --log_every 1 --val_every 3 --val_examples 6"
)
COMMON += " --save_every 3 --num_workers 0 --warmup_steps 2 --max_lr 1e-3"
JOBS = {
    "pretrain": "pretrain --init {dense} --data_dir {text} --fim_rate 0.5",
    "uneven": "pretrain --init {dense} --data_dir {text} --batch_size 3 --grad_accum 3 --grad_checkpoint",
    "one_pass": "pretrain --init {dense} --data_dir {text} --batch_size 5 --grad_accum 1 --num_workers 1",
    "diffusion": "pretrain --init {dense} --data_dir {text} --objective diffusion",
    "qat": "qat --init {dense} --data_dir {text} --lambda_steps 2 --distill 0.5 --sub_norms",
    # Nine rows: the third step has one, and leaves the second process idle.
    "stage_2": "qat --stage 2 --init {ternary} --data_dir {rows}",
    "lora": "tune --model {dense} --dataset {pairs} --lora_dropout 0.3 --val_fraction 0.3 --max_lr 0.01",
    "taught": "pretrain --init {dense} --data_dir {text} --teacher {mixtral} --distill_steps 5",
    "taught_lora": "tune --model {dense} --dataset {pairs} --val_fraction 0.3 --teacher {ternary} --batch_size 1",
    # Its experts get adapters, and the rows of its end token train.
    "experts": "tune --model {mixtral} --dataset {pairs} --val_fraction 0.3",
    # Nine pairs train, so the third step has one.
    "dpo": "tune --model {dense} --dataset {preferences} --val_fraction 0.3",
    "dpo_experts": "tune --model {mixtral} --dataset {preferences} --val_fraction 0.3",
    "grpo": "tune --model {dense} --dataset {preferences} --val_fraction 0.3 --reward {reward} --gen_length 6",
    "grpo_full": "tune --model {dense} --dataset {preferences} --reward {reward} --gen_length 6 --full --group_size 3",
    # Text never reaches the adapter of its vision tower.
    "multimodal": "tune --model {gemma} --dataset {pairs} --val_fraction 0.3",
}
CASES = [(job, mode) for job in JOBS for mode in ("ddp", "fsdp") if mode == "ddp" or SHARDS_ON_CPU]


def alone(words):
    assert main(overriding(words)) == 0


@pytest.fixture(scope="module")
def runs(on_two, shards, tmp_path_factory):
    """A folder with JOB.one, JOB.ddp and JOB.fsdp, and the second halves of those on the other count."""
    root = tmp_path_factory.mktemp("runs")
    places = {"text": shards.path, **{name: root / name for name in ("dense", "ternary", "rows", "pairs")}}
    for name, changes in (("dense", {}), ("ternary", {"ternary": "latent"})):
        small_model(**changes).save_pretrained(places[name])
        shards.tokenizer.save_pretrained(places[name])
    places["gemma"] = root / "gemma"
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=shape | {"vocab_size": shards.vocab_size, "num_key_value_heads": 1, "head_dim": 8},
        vision_config=shape | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(places["gemma"])
    shards.tokenizer.save_pretrained(places["gemma"])
    places["mixtral"] = root / "mixtral"
    shape |= {"num_key_value_heads": 1, "num_local_experts": 3, "tie_word_embeddings": True}
    config = MixtralConfig(vocab_size=shards.vocab_size, eos_token_id=None, **shape)
    MixtralForCausalLM(config).save_pretrained(places["mixtral"])
    shards.tokenizer.save_pretrained(places["mixtral"])
    pairs = [{"instruction": "a", "output": "self " * (1 + n % 4) + str(n)} for n in range(10)]
    places["pairs"] = write_jsonl(root / "pairs.jsonl", pairs)
    preferences = [
        {"prompt": f"a{n}", "chosen": " self" * (1 + n % 4), "rejected": f" {n}"} for n in range(12)
    ]
    places["preferences"] = write_jsonl(root / "preferences.jsonl", preferences)
    (root / "reward.py").write_text("def even(completion_ids): return [ids[0] % 2 for ids in completion_ids]")
    places["reward"] = f"{root / 'reward.py'}:even"
    convert([places["pairs"]], places["rows"], ConvertSettings(tokenizer=shards.path, val_fraction=0))

    def command(job, folder, *more):
        name, *words = (word.format(**places) for word in JOBS[job].split())
        return [name, *COMMON.split(), *words, "--run_dir", root / f"{job}.{folder}", *more]

    def first_half(job, source, folder):
        shutil.copytree(root / f"{job}.{source}", root / f"{job}.{folder}")
        shutil.rmtree(Run(root / f"{job}.{folder}").latest_checkpoint())

    commands = {}
    for job in JOBS:
        alone(command(job, "one"))
    for job, mode in CASES:
        first_half(job, "one", f"one_then_{mode}")
        commands[f"{job} {mode}"] = command(job, mode, "--parallel", mode)
        commands[f"{job} then {mode}"] = command(job, f"one_then_{mode}", "--parallel", mode, "--resume")
    on_two(commands)
    for job, mode in CASES:
        first_half(job, mode, f"{mode}_then_one")
        alone(command(job, f"{mode}_then_one", "--resume"))
    return root


@pytest.mark.parametrize("way", ["{}", "one_then_{}", "{}_then_one"])
@pytest.mark.parametrize(("job", "mode"), CASES)
def test_two_processes_train_as_one_does(runs, job, mode, way):
    expected, found = Run(runs / f"{job}.one"), Run(runs / f"{job}.{way.format(mode)}")
    assert [row["step"] for row in found.rows("loss")] == [1, 2, 3, 4, 5, 6]
    assert losses(found.path) == pytest.approx(losses(expected.path), abs=1e-5, rel=0)
    for field in ("val_loss", "val_bpb", "grad_norm"):
        wanted = [row[field] for row in expected.rows(field)]
        assert [row[field] for row in found.rows(field)] == pytest.approx(wanted, rel=1e-4)
    for file in expected.latest_checkpoint().glob("*.safetensors"):
        theirs = load_file(found.latest_checkpoint() / file.name)
        torch.testing.assert_close(theirs, load_file(file), atol=1e-4, rtol=0)
    assert found.status()["state"] == "finished"


def test_fsdp_from_python(shards, tmp_path):
    """The checks are in the script, since they look inside each rank."""
    if not SHARDS_ON_CPU:
        pytest.skip("this torch shards on GPUs only")
    job = torchrun(Path(__file__).with_name("sharded.py"), shards.path, tmp_path)
    output = job.communicate(timeout=900)[0]
    assert job.returncode == 0, output


@given(count=st.integers(1, 40), batch_size=st.integers(1, 9), world=st.integers(1, 9))
def test_each_example_goes_to_one_process(count, batch_size, world):
    examples, indices = SyntheticExamples(10**6, 4, [0]), range(7, 7 + count)
    shares = [RankSlice(batch_size, Group(rank, world)) for rank in range(world)]
    batches = [share.batch(examples, indices) for share in shares]
    dealt = [row for batch in batches if not batch.idling for row in batch.tensors["input_ids"].tolist()]
    assert sorted(dealt) == sorted(examples[index].input_ids.tolist() for index in indices)
    assert sum(batch.target_count for batch in batches) == sum(b.count_tokens() for b in batches) == 4 * count
    most = shares[0].size(count) * shares[0].passes(count)
    assert shares[0].size(count) <= batch_size
    assert all(len(batch.tensors["input_ids"]) <= most for batch in batches)
