"""DPO and GRPO against TRL's own trainers: the loss and every gradient, over three steps of plain SGD."""

from collections import defaultdict

import pytest
import torch

from forge_lab.recipes import tune
from forge_lab.settings import TuneSettings
from forge_lab.training import fit

from support import write_jsonl

STEPS, RATE = 3, 0.05
ASKED = ["Port cudaFree(p);", "Port to HIP: cudaMalloc(p); x; x;", "cudaSync", "Port cudaEvent(p); x;"]
ANSWERS = [("hipFree(p);", "cudaFree(p); x; x; x;"), ("hipMalloc(p); x; x;", "x;"), ("hipSync", "hipEvent")]
ANSWERS.append(("hipEvent(p);", "hipEvent(p); x; x;"))


def said(role, text):
    return [{"role": role, "content": text}]


FORMS = {
    "plain": lambda q, a, b: {"prompt": q, "chosen": f" {a}", "rejected": f" {b}"},
    "plain, merging at the boundary": lambda q, a, b: {"prompt": f"{q} ", "chosen": a, "rejected": b},
    "plain, no prompt": lambda q, a, b: {"chosen": f"{q} {a}", "rejected": f"{q} {b}</s>"},
    "messages": lambda q, a, b: {
        "prompt": said("system", "x;") + said("user", q),
        "chosen": said("assistant", a),
        "rejected": said("assistant", b),
    },
    "messages, no prompt": lambda q, a, b: {
        "chosen": said("user", q) + said("assistant", a),
        "rejected": said("user", q) + said("assistant", b),
    },
}


def gradients(model):
    return {
        name.removeprefix("network."): weight.grad.clone()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def ours(tmp_path, base, rows, **changes):
    """Returns the settings, each step's row of the log, and each step's gradients. A step has all four rows."""
    fixed = {"max_steps": STEPS, "batch_size": 2, "grad_accum": 2, "grad_clip": 0, "val_fraction": 0}
    fixed |= {"max_lr": RATE, "min_lr": RATE, "warmup_steps": 0, "device": "cpu"}
    dataset = write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = tune.resolve(
        TuneSettings(run_dir=tmp_path / "run", model=base, dataset=dataset, **fixed | changes)
    )
    model, seen = tune.build_model(settings, data := tune.load_data(settings)), []

    def sgd(model):
        optimizer = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], RATE)
        optimizer.register_step_pre_hook(lambda *_: seen.append(gradients(model)))
        return optimizer

    result = fit(tune.objective_for(model, settings), data, settings, optimizer=sgd)
    return settings, result.run.rows("loss"), seen


def theirs(kind, config, settings, rows, options, **parts):
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    def load():
        return AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)

    model, seen = load(), []
    if not settings.full:
        torch.manual_seed(settings.seed)
        adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        model = get_peft_model(model, adapter)
    elif "beta" in options:
        parts["ref_model"] = load()

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen.append(gradients(model))

    fixed = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    fixed |= {"max_steps": STEPS, "optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    arguments = config(str(settings.run_dir.parent / "trl"), max_grad_norm=0, **fixed, **options)
    tokenizer = AutoTokenizer.from_pretrained(settings.model, pad_token="</s>")
    trainer = kind(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Record()],
        **parts,
    )
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row], seen


def assert_equal(our_log, our_gradients, their_log, their_gradients, names):
    assert len(our_gradients) == len(their_gradients) == STEPS
    for row, expected in zip(our_log, their_log, strict=True):
        assert [row[name] for name in names] == pytest.approx([expected[n] for n in names.values()], abs=1e-4)
    for found, expected in zip(our_gradients, their_gradients, strict=True):
        assert found.keys() == expected.keys() and max(x.norm() for x in expected.values()) > 0.01
        for name, gradient in expected.items():
            assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        *((form, {}) for form in FORMS),
        ("messages", {"full": True, "beta": 0.02}),
        ("messages", {"grad_checkpoint": True}),
        ("plain", {"context": 16}),
    ],
)
def test_dpo(chat_base, tmp_path, form, changes):
    from trl import DPOConfig, DPOTrainer

    rows = [FORMS[form](asked, *answers) for asked, answers in zip(ASKED, ANSWERS, strict=True)]
    settings, *found = ours(tmp_path, chat_base, rows, **changes)
    options = {"per_device_train_batch_size": 4, "beta": settings.beta, "max_length": settings.context}
    names = {"loss": "loss", "margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
    assert_equal(*found, *theirs(DPOTrainer, DPOConfig, settings, rows, options), names)
    assert found[0][0]["accuracy"] == 0 < found[0][-1]["accuracy"]


@pytest.mark.parametrize(
    ("messages", "changes"),
    [(False, {}), (True, {"temperature": 0.7}), (True, {"full": True, "temperature": 1.3, "gen_length": 90})],
)
def test_grpo(chat_base, tmp_path, messages, changes):
    """TRL is given our samples. It calls the same rewards, one of which skips answers, with the same values."""
    from trl import GRPOConfig, GRPOTrainer

    calls = []

    def spread(prompts, completions, completion_ids, level, trainer_state, **_):
        calls.append(
            (trainer_state.global_step, [*zip(prompts, completions, completion_ids, level, strict=True)])
        )
        return [
            None if ids[0] % 5 == 0 else n * (sum(ids) % 7)
            for ids, n in zip(completion_ids, level, strict=True)
        ]

    def brevity(completion_ids, level, **_):
        return [
            None if ids[0] % 10 == 0 else -0.1 * n * len(ids)
            for ids, n in zip(completion_ids, level, strict=True)
        ]

    rows = [{"prompt": said("user", q) if messages else q, "level": n} for n, q in enumerate(ASKED)]
    changes = {"reward": [spread, brevity], "group_size": 6, "gen_length": 60} | changes
    settings, *found = ours(tmp_path, chat_base, rows, **changes)
    our_calls = [calls.pop(0) for _ in range(STEPS)]
    assert 0 < min(row["cut_off"] for row in found[0]) < 1  # so that the answers' lengths differ
    asked = {tuple(q.input_ids.tolist()): q.columns["level"] for q in tune.load_data(settings).train.examples}

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            answers = defaultdict(list)
            for _, _, ids, level in our_calls[self.state.global_step][1]:
                answers[level].append(ids)
            return [answers[asked[tuple(ids)]].pop() for ids in prompt_ids], None, None

    options = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 4, "num_generations": 6}
    options |= {"temperature": settings.temperature, "max_completion_length": settings.gen_length}
    expected = theirs(Replaying, GRPOConfig, settings, rows, options, reward_funcs=[spread, brevity])
    names = {
        "loss": "loss",
        "reward": "reward",
        "reward_std": "reward_std",
        "length": "completions/mean_length",
    }
    names |= {"cut_off": "completions/clipped_ratio", "equal_groups": "frac_reward_zero_std"}
    assert_equal(*found, *expected, names | {"reward_brevity": "rewards/brevity/mean"})
    for (step, given), (their_step, their_given) in zip(our_calls, calls, strict=True):
        assert (step, sorted(map(repr, given))) == (their_step, sorted(map(repr, their_given)))
