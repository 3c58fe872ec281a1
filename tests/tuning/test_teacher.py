"""A teacher in `pretrain` and `tune`."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import forge_lab as fl
from forge_lab.data.examples import IGNORE
from forge_lab.errors import ForgeError
from forge_lab.kernels import cross_entropy
from forge_lab.models import Transformer
from forge_lab.models.causal import CausalModel, load_network
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.recipes import pretrain
from forge_lab.runs import Run
from forge_lab.settings import PretrainSettings, TuneSettings
from forge_lab.training import CrossEntropy, Distillation

from support import losses, small_model

CPU = torch.device("cpu")
KINDS = {
    "ours": ("llama", {}),
    "lora": ("llama", {}),
    "gpt2": ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "capped": ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16, "num_key_value_heads": 2}),
    "biased": ("phi", {}),
}


@pytest.fixture(scope="module")
def model_of(make_base):
    def make(name, **changes):
        kind, own = KINDS[name]
        files = ModelFiles.open(make_base(kind, **own | changes))
        if name == "ours":
            return Transformer.from_pretrained(files.folder)
        if name == "lora":
            return LoraModel(files, TuneSettings(), CPU, torch.float32)
        return CausalModel(load_network(files, CPU, torch.float32).requires_grad_(True))

    return make


@pytest.fixture
def batch():
    ids = torch.randint(400, (3, 20), generator=torch.Generator().manual_seed(0))
    targets = ids.roll(-1, 1)
    targets[0, :15], targets[2, 9:] = IGNORE, IGNORE
    return ids, targets


@pytest.mark.parametrize(
    ("student", "teacher", "size"),
    [
        ("ours", "ours", 576),
        ("ours", "gpt2", 448),
        ("ours", "capped", 576),
        ("ours", "biased", 448),
        ("lora", "ours", 512),
        ("lora", "gpt2", 576),
        ("capped", "ours", 448),
        ("biased", "capped", 576),
    ],
)
def test_the_gradient_is_that_of_a_plain_kl_divergence(model_of, batch, student, teacher, size):
    student, teacher = model_of(student), model_of(teacher, seed=1, vocab_size=size)
    (ids, targets), weights = batch, [w for w in student.parameters() if w.requires_grad]
    kept, shared = targets != IGNORE, min(size, 512)
    ours = student(ids)[kept].log_softmax(-1)
    theirs = teacher(ids)[kept][:, :shared].log_softmax(-1).detach()
    hard = F.nll_loss(ours, targets[kept], reduction="sum")
    soft = F.kl_div(ours[:, :shared], theirs, reduction="sum", log_target=True)
    expected = torch.autograd.grad(0.7 * hard + 0.3 * soft, weights)

    loss = Distillation(student, teacher, 0.3).train()(ids, targets)
    torch.testing.assert_close(loss, hard)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("student", "teacher", "most"),
    [
        ("ours", "ours", 8),
        ("ours", "gpt2", 8),
        ("lora", "gpt2", 8),
        ("lora", "capped", 34),
        ("biased", "ours", 34),
    ],
)
def test_logits_exist_a_chunk_at_a_time_or_else_only_at_the_targets(
    model_of, batch, monkeypatch, student, teacher, most
):
    monkeypatch.setattr(cross_entropy, "MIN_CHUNK_ROWS", 8)
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK_LOGITS", 1)
    rows = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.shape[-1:] == (512,) and result.stride(-1) == 1:
                rows.add(result.numel() // 512)
            return result

    objective = Distillation(model_of(student), model_of(teacher), 0.5).train()
    with Watch():
        objective(*batch)
    assert max(rows) == most


@pytest.mark.parametrize("full", [False, True])
def test_a_student_learns_what_only_its_teacher_knows(settings, tuned, tmp_path, full):
    """With `distill` at 1, the data's own answers give no gradient. The teacher is an adapter."""
    flags = settings(tmp_path, batch_size=7, grad_accum=1, max_steps=40, full=full).given()
    log = losses(fl.tune(**flags, teacher=tuned.run.path, distill=1).run.path)
    assert log[40] < log[1] / 4
    untaught = losses(
        fl.tune(**flags | {"run_dir": tmp_path / "b"}, teacher=flags["model"], distill=1).run.path
    )
    assert untaught[40] > log[1] / 2


@pytest.mark.parametrize("full", [False, True])
def test_a_resumed_run_is_exact_and_its_teacher_may_move_but_not_change(settings, make_base, tmp_path, full):
    def run(name, **flags):
        return fl.tune(**settings(tmp_path / name, full=full, schedule_steps=4, **flags).given())

    teacher = make_base("gpt2", seed=1, vocab_size=576)
    whole, plain = run("whole", max_steps=4, teacher=teacher, distill_steps=9), run("plain", max_steps=4)
    run("halves", max_steps=2, teacher=teacher, distill_steps=9)
    with pytest.raises(ForgeError, match="another teacher"):
        run("halves", extra_steps=2, teacher=make_base("gpt2", seed=2, vocab_size=576))
    with pytest.raises(ForgeError, match="began without a teacher"):
        run("plain", extra_steps=2, teacher=teacher)
    with pytest.raises(ForgeError, match="Give teacher"):
        run("halves", extra_steps=2, teacher=None)
    run("halves", extra_steps=1, teacher=shutil.move(teacher, tmp_path / "moved"))
    halves = run("halves", extra_steps=1)
    assert losses(halves.run.path) == losses(whole.run.path) != losses(plain.run.path)
    assert losses(whole.run.path)[1] == pytest.approx(losses(plain.run.path)[1])
    assert whole.run.rows("distill")[2]["distill"] == pytest.approx(0.5 * (1 - 3 / 9))
    stored = [
        {(file.name, name) for file in each.checkpoint.glob("*.safetensors") for name in load_file(file)}
        for each in (whole, plain)
    ]
    assert stored[0] == stored[1]


def test_an_unsuitable_teacher_is_refused_before_anything_is_made(
    settings, make_base, make_experts, shards, tmp_path
):
    small_model(vocab_size=512).save_pretrained(other := tmp_path / "other")
    shards.tokenizer.save_pretrained(other)
    small_model(vocab_size=448).save_pretrained(bare := tmp_path / "bare")
    small_model(mask_token_id=399).save_pretrained(diffusion := tmp_path / "diffusion")
    for flags, message in [
        ({"teacher": other}, "another vocabulary than the student"),
        ({"teacher": bare}, "has 448 token ids"),
        ({"teacher": diffusion}, "is a diffusion model"),
        ({"teacher": make_base(vocab_size=200)}, "only 200"),
        ({"teacher": make_base("gpt2", max_position_embeddings=8)}, "takes 8 tokens"),
        ({"teacher": tmp_path / "absent"}, "is not a folder"),
        ({"distill": 0.3}, "Give teacher"),
        ({"teacher": make_base(), "model": make_experts("mixtral")}, "Set balance_weight to 0"),
    ]:
        with pytest.raises(ForgeError, match=message):
            fl.tune(**settings(tmp_path / "run", **flags).given())
        assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def pretraining(shards, tmp_path_factory):
    """Flags of a short run, and a teacher that has trained for longer."""
    flags = {"data_dir": shards.path, "depth": 1, "context": 32, "batch_size": 8, "grad_accum": 1}
    teacher = fl.pretrain(run_dir=tmp_path_factory.mktemp("teacher"), max_steps=150, device="cpu", **flags)
    return flags | {"max_steps": 30, "device": "cpu", "log_every": 1}, teacher.run


def test_a_sweep_shows_a_pretrained_students_gain_and_a_notebook_trains_alike(pretraining, tmp_path):
    flags, teacher = pretraining
    fl.sweep(
        "pretrain", run_dir=tmp_path / "sweep", vary={"distill": [0, 0.5]}, teacher=teacher.path, **flags
    )
    plain, taught = (Run(tmp_path / "sweep" / f"distill={share}") for share in (0.0, 0.5))
    assert taught.rows("val_loss")[-1]["val_loss"] < plain.rows("val_loss")[-1]["val_loss"] - 0.01

    lab = fl.Lab(preset="smoke", work_dir=tmp_path, teacher=str(teacher.path), fim_rate=0, **flags)
    job = lab.job(pretrain.resolve(lab.settings(PretrainSettings).replace(run_dir=tmp_path / "lab")))
    model = job.model()
    assert isinstance(model, Transformer)
    assert losses(lab.train(model, job.data(), job.settings).run.path) == losses(taught.path)

    class Own(CrossEntropy):
        def forward(self, input_ids, targets):
            return self.cross_entropy(input_ids, targets)

    with pytest.raises(ForgeError, match="Your loss takes the place"):
        job.fit(Own(model), job.settings.replace(run_dir=tmp_path / "own"))


def test_a_pretraining_run_outlives_its_teachers_checkpoint(pretraining, cli, tmp_path):
    flags, teacher = pretraining
    teacher = shutil.copytree(teacher.path, tmp_path / "teacher")
    flags = flags | {"teacher": teacher, "schedule_steps": 9, "max_steps": 4}
    whole = fl.pretrain(run_dir=tmp_path / "whole", **flags)
    fl.pretrain(run_dir=tmp_path / "halves", **flags | {"max_steps": 2})
    with pytest.raises(ForgeError, match="which diffusion does not"):
        fl.pretrain(run_dir=tmp_path / "masked", objective="diffusion", **flags)
    shutil.rmtree(teacher)
    cli("pretrain", "--run_dir", tmp_path / "halves", "--extra_steps", 2, "--device", "cpu")
    assert losses(tmp_path / "halves") == losses(whole.run.path)
