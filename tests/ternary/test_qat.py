import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import forge_lab as fl
from forge_lab.checksums import read_state
from forge_lab.data.examples import IGNORE
from forge_lab.models import Transformer, named_config
from forge_lab.models.ternary import pack, ternarize, ternary_layers
from forge_lab.recipes import qat
from forge_lab.recipes.convert import convert
from forge_lab.runs import Run, checkpoint_step
from forge_lab.settings import ConvertSettings, QatSettings
from forge_lab.training import CrossEntropy, Distillation, memory, validation_loss
from forge_lab.training.checkpoints import best_checkpoint

from support import edit_json, losses, small_model

SMALL = {
    "batch_size": 4,
    "grad_accum": 1,
    "warmup_steps": 2,
    "log_every": 1,
    "val_examples": 16,
    "num_workers": 0,
}


@pytest.fixture
def stage_1(cli, shards, tmp_path):
    def run(name="run", status=0, **changes):
        chosen = {**SMALL, "device": "cpu", "data_dir": shards.path, "run_dir": tmp_path / name} | changes
        printed = cli(
            "qat", *(word for key, value in chosen.items() for word in (f"--{key}", value)), status=status
        )
        return printed if status else Run(tmp_path / name)

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_wins_back_what_rounding_cost(stage_1, dense_run, device):
    run = stage_1(init=dense_run.path, max_steps=30, distill=0.3, device=device)
    assert [row["lambda"] for row in run.rows("loss")] == [min(step / 6, 1) for step in range(1, 31)]
    settings = QatSettings(**run.record()["settings"])
    data, dense = qat.load_data(settings), Transformer.from_pretrained(dense_run.latest_checkpoint())
    before, (rounded, trained) = (
        validation_loss(dense, data, settings),
        [r["val_loss"] for r in run.rows("val_loss")],
    )
    assert validation_loss(ternarize(dense), data, settings) == pytest.approx(rounded)  # validated at λ = 1
    assert rounded > before and rounded - trained > 0.9 * (rounded - before)


def test_by_default_a_dense_start_teaches_until_the_last_step(stage_1, dense_run):
    run = stage_1(init=dense_run.path, max_steps=4)
    assert [row["distill"] for row in run.rows("loss")] == pytest.approx([0.6, 0.4, 0.2, 0])
    constant = stage_1("constant", init=dense_run.path, max_steps=4, distill=0.6, distill_steps=0)
    assert losses(run.path)[2] == pytest.approx(losses(constant.path)[2], rel=1e-4)  # after one equal update
    assert losses(run.path)[4] != pytest.approx(losses(constant.path)[4], rel=1e-4)
    assert stage_1(extra_steps=2).rows("loss")[-1]["distill"] == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"optimizer": "muon", "max_lr": 4e-3, "schedule": "wsd", "distill": 0.8, "distill_steps": 100}),
        ({"max_steps": None}, {"lambda_steps": 1000, "distill_steps": 5000}),
        ({"optimizer": "adamw"}, {"max_lr": 1e-3, "distill": 0.8}),
        ({"distill": 0}, {"max_lr": 4e-3, "teacher": None, "lambda_steps": 20}),
        ({"init": None, "depth": 16}, {"optimizer": "muon", "max_lr": 2e-3, "distill": 0, "teacher": None}),
        ({"init": None, "teacher": "DENSE"}, {"distill": 0.8}),
        ({"init": "TERNARY"}, {"max_lr": 2.83e-3, "lambda_steps": 0, "distill": 0, "teacher": None}),
        ({"init": "TERNARY", "stage": 2}, {"optimizer": "adamw", "max_lr": 3e-4, "teacher": None}),
    ],
)
def test_the_defaults_suit_the_start_and_what_was_set(dense_run, tmp_path, given, expected):
    ternarize(small_model()).save_pretrained(tmp_path / "ternary")
    models = {"DENSE": dense_run.path, "TERNARY": tmp_path / "ternary"}
    given = {"run_dir": tmp_path / "run", "init": "DENSE", "max_steps": 100} | given
    settings = qat.resolve(QatSettings(**{name: models.get(value, value) for name, value in given.items()}))
    assert settings.model_dump(include=set(expected)) == expected
    assert qat.resolve(settings) == settings


def test_a_model_of_the_users_own_is_taught_only_on_request(dense_run, shards, tmp_path):
    def with_a_gain(model):
        model.model.layers[0].mlp.gain = torch.nn.Linear(2, 2)
        return model

    flags = SMALL | {"data_dir": shards.path, "max_steps": 2, "device": "cpu"}
    built = fl.qat(run_dir=tmp_path / "built", init=dense_run.path, build=with_a_gain, **flags)
    assert built.run.record()["objective"] == "CrossEntropy"
    own = with_a_gain(Transformer.from_pretrained(dense_run.latest_checkpoint()))
    taught = fl.qat(run_dir=tmp_path / "taught", init=own, distill=0.5, **flags)
    assert taught.run.record()["objective"] == "Distillation" and taught.step == 2


def test_a_hook_of_the_users_own_leaves_the_fade_and_may_not_be_edited(dense_run, shards, tmp_path):
    def train(hook, steps):
        chosen = {"run_dir": tmp_path, "init": dense_run.path, "data_dir": shards.path, "device": "cpu"}
        settings = qat.resolve(QatSettings(**SMALL, **chosen, max_steps=steps, resume=True))
        data = qat.load_data(settings)
        return qat.train(qat.build_objective(settings, data), data, settings, before_step=hook).run

    row = train(lambda step: {"mine": step}, 2).rows("loss")[0]
    assert (row["mine"], row["distill"]) == (1, 0.4) and "lambda" not in row
    with pytest.raises(fl.ForgeError, match="other code"):
        train(lambda step: {"mine": -step}, 3)


def test_a_run_from_before_muon_and_the_fade_keeps_its_recipe(stage_1, dense_run):
    command = {"init": dense_run.path, "distill": 0.25, "schedule_steps": 5}
    recipe = {"optimizer": "adamw", "max_lr": 1e-3, "schedule": "cosine", "decay_share": 0.2}
    whole = stage_1("whole", max_steps=4, distill_steps=0, **command, **recipe)
    old = stage_1(max_steps=2, distill_steps=0, **command, **recipe)
    settings = {name: value for name, value in old.settings().items() if name != "distill_steps"}
    edit_json(old.record_path, settings=settings)
    stage_1(max_steps=2, **command)  # the command that made it finds it finished
    edit_json(old.record_path, settings=settings)
    assert losses(stage_1(extra_steps=2).path) == losses(whole.path)


def test_with_muon_a_teacher_costs_little_more_memory_than_adamw_alone():
    with torch.device("meta"):
        alone = CrossEntropy(Transformer(named_config("3B")))
        taught = Distillation(alone.model, Transformer(named_config("3B")), 0.5)
    cuda = torch.device("cuda")
    before = memory.estimate(alone, QatSettings(optimizer="adamw"), 2048, cuda).state
    assert before < memory.estimate(taught, QatSettings(), 2048, cuda).state < 1.03 * before


def test_a_run_resumed_inside_the_warm_up_logs_the_same_losses(stage_1, dense_run):
    chosen = {
        "init": dense_run.path,
        "distill": 0.5,
        "sub_norms": True,
        "lambda_steps": 5,
        "schedule_steps": 7,
    }
    whole = stage_1("whole", max_steps=7, **chosen)
    stage_1("parts", max_steps=3, **chosen)
    assert losses(stage_1("parts", max_steps=7, resume=True).path) == losses(whole.path)
    assert "distill: was 0.5, now 0.1" in stage_1("parts", 1, max_steps=9, resume=True, distill=0.1)


def test_from_scratch_the_best_validated_step_is_kept(stage_1, monkeypatch):
    scripted = iter([9.0, 5.0, 3.0, 4.0, 6.0])
    monkeypatch.setattr("forge_lab.training.validation.summed_loss", lambda *_: next(scripted))
    run = stage_1(max_steps=4, context=16, val_every=1, keep_last=1, max_lr=1e-6)
    assert [checkpoint_step(folder) for folder in run.checkpoints()] == [2, 4]
    block = Transformer.from_pretrained(best_checkpoint(run)).model.layers[0]
    assert checkpoint_step(qat.starting_point(run.path)) == 2
    assert block.mlp.down_proj.weight.std().item() == pytest.approx(0.02 / 8**0.5, rel=0.02)


def test_distillation_has_the_gradient_of_the_mixture_and_the_value_of_cross_entropy():
    student, teacher = ternarize(small_model()), small_model(seed=1)
    teacher.lm_head.weight.data *= 20
    ids, targets = torch.randint(400, (2, 2, 9), generator=torch.Generator().manual_seed(0))
    targets[0, :5] = IGNORE
    kept = targets != IGNORE
    ours, theirs = student(ids)[kept].log_softmax(-1), teacher(ids)[kept].log_softmax(-1).detach()
    hard = F.nll_loss(ours, targets[kept], reduction="sum")
    mixture = 0.7 * hard + 0.3 * F.kl_div(ours, theirs, reduction="sum", log_target=True)
    expected = torch.autograd.grad(mixture, list(student.parameters()))

    objective = Distillation(student, teacher, 0.3)
    (loss := objective(ids, targets)).backward()
    torch.testing.assert_close([weight.grad for weight in student.parameters()], expected)
    torch.testing.assert_close([loss, objective.eval()(ids, targets)], [hard, hard])
    assert all(weight.grad is None for weight in teacher.parameters())


def test_10b_is_built_on_the_meta_device_and_refused_before_it_is_allocated(stage_1, tmp_path, monkeypatch):
    with torch.device("meta"):
        model = ternarize(Transformer(named_config("10B")), sub_norms=True)
    assert round(model.count_parameters() / 1e9, 1) == 9.9 and len(ternary_layers(model)) == 7 * 45
    needed = memory.estimate(CrossEntropy(model), QatSettings(optimizer="adamw"), 2048, torch.device("cuda"))
    assert needed.state == 16 * model.count_parameters()
    assert sum(weight.nbytes for weight in pack(model).parameters()) < 3.1e9

    monkeypatch.setattr(memory, "_capacity", lambda _: 64e9)
    monkeypatch.setattr(Transformer, "_initialise", lambda *_: pytest.fail("it was allocated"))
    message = stage_1(status=1, config="10B", max_steps=1)
    assert "for weights, gradients and optimizer" in message and "has 64.0 GB" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distill": 0.5}, "Give init or teacher"),
        ({"teacher": "DENSE", "distill": 0}, "no effect while distill is 0"),
        ({"init": "DENSE", "config": "tiny"}, "its own shape, which is not tiny"),
        ({"init": "DENSE", "random_init": True}, "Leave one out"),
        ({"init": "DENSE", "context": 65}, "has a context of 64"),
        ({"init": "/no/such/run"}, "is not a folder"),
        ({"epochs": 2}, "epochs is for stage 2"),
        ({"stage": 3}, "stage cannot be '3'"),
        ({"stage": 2}, "set random_init"),
        ({"stage": 2, "init": "DENSE"}, "holds no ternary model"),
        ({"stage": 2, "random_init": True}, "has no labels"),
        ({"stage": 2, "random_init": True, "lambda_steps": 5}, "λ is 1 throughout"),
        ({"data_dir": "none"}, "There is no data_dir"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(stage_1, dense_run, tmp_path, changes, message):
    changes = {name: dense_run.path if value == "DENSE" else value for name, value in changes.items()}
    assert message in stage_1(status=1, max_steps=1, **changes)
    assert not list(tmp_path.iterdir())


def test_another_tokenizer_is_refused_and_a_packed_model_is_warned_of(caplog, stage_1, dense_run, tmp_path):
    other = convert(["stdlib"], tmp_path / "other", ConvertSettings(vocab_size=400, max_documents=3))
    assert "another vocabulary" in stage_1(status=1, init=dense_run.path, data_dir=other.path, max_steps=1)
    pack(ternarize(small_model())).save_pretrained(tmp_path / "packed")
    assert stage_1(init=tmp_path / "packed", max_steps=1).checkpoints() and "is packed" in caplog.text


def test_a_default_run_resumes_after_the_folder_that_it_began_from_is_gone(stage_1, dense_run, tmp_path):
    llm = fl.load(dense_run.path, device="cpu")
    llm.model.save_pretrained(folder := tmp_path / "plain")
    llm.tokenizer.save_pretrained(folder)
    (folder / "other files").mkdir()
    whole = stage_1("whole", init=folder, max_steps=4)
    stage_1(init=folder, max_steps=2, schedule_steps=4)
    shutil.rmtree(folder)
    run = stage_1(max_steps=4, resume=True)
    assert losses(run.path) == losses(whole.path) and not list(run.path.rglob("other files"))


def test_the_teacher_stays_the_checkpoint_that_it_was(stage_1, dense_run, tmp_path):
    dense = Run(shutil.copytree(dense_run.path, tmp_path / "dense"))
    first = dense.latest_checkpoint()
    stage_1(init=dense.path, distill=0.5, max_steps=1)
    state = shutil.copytree(first, first.with_name("step_00000999")) / "training_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"val_loss": 0.1}))
    run = stage_1(init=dense.path, distill=0.5, max_steps=2, resume=True)
    assert run.record()["settings"]["teacher"] == str(first)


def test_the_same_command_resumes_after_its_teacher_has_trained_on(stage_1, dense_run, tmp_path):
    teacher = Run(shutil.copytree(dense_run.path, tmp_path / "teacher"))
    first, chosen = (
        teacher.latest_checkpoint(),
        {"init": teacher.path, "teacher": teacher.path, "distill": 0.5},
    )
    stage_1(max_steps=1, **chosen)
    edit_json(shutil.copytree(first, first.with_name("step_00009999")) / "training_state.json", val_loss=0.1)
    assert stage_1(extra_steps=1, **chosen).record()["settings"]["teacher"] == str(first)


def test_a_run_outlives_the_checkpoint_that_it_began_from(stage_1, dense_run, tmp_path):
    dense = Run(shutil.copytree(dense_run.path, tmp_path / "dense"))
    chosen = {"init": dense.path, "teacher": dense.path, "distill": 0.5, "schedule_steps": 5}
    whole = stage_1("whole", max_steps=3, **chosen)
    stage_1(max_steps=1, **chosen)
    shutil.rmtree(dense.checkpoints_dir)
    small_model().save_pretrained(dense.checkpoints_dir / "step_00009999")
    stage_1(extra_steps=1, **chosen)
    assert losses(stage_1(extra_steps=1).path) == losses(whole.path)


def test_a_checkpoint_inside_the_warm_up_of_lambda_has_its_ternary_loss(stage_1, dense_run):
    run = stage_1(init=dense_run.path, max_steps=2, lambda_steps=100)
    settings, best = QatSettings(**run.record()["settings"]), best_checkpoint(run)
    packed = validation_loss(pack(Transformer.from_pretrained(best)), qat.load_data(settings), settings)
    assert read_state(best)["val_loss"] == pytest.approx(packed, rel=1e-3)


def test_a_short_run_leaves_both_warm_ups_and_a_lengthened_one_learns_on(stage_1):
    chosen = {"depth": 1, "context": 16, "warmup_steps": "none"}
    rows = stage_1(max_steps=10, **chosen).rows("loss")
    assert max(row["lr"] for row in rows[:2]) == 8e-3 and rows[2]["lambda"] == 1
    longer, new = stage_1(max_steps=100, resume=True, **chosen), stage_1("new", max_steps=100, **chosen)
    assert longer.rows("val_loss")[-1]["val_loss"] < new.rows("val_loss")[-1]["val_loss"] + 0.1
