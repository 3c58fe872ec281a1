"""Run by torchrun on two ranks: models that are built, gathered and saved in parts, against DDP's results."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

sys.path.append(str(Path(__file__).parents[1]))

from forge_lab.data.shards import Shards
from forge_lab.data.windows import next_token_data
from forge_lab.hardware.processes import process_group
from forge_lab.models import Transformer
from forge_lab.models.ternary import ternarize
from forge_lab.settings import TrainSettings
from forge_lab.training import CrossEntropy, Distillation, checkpoints, fit
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.loop import Engine, make_batch
from forge_lab.training.parallel import Replicated, build_device

from support import losses, small_model

data, root = next_token_data(Shards(sys.argv[1]), 16, seed=0), Path(sys.argv[2])
SETTINGS = TrainSettings(
    batch_size=2, grad_accum=2, warmup_steps=1, log_every=1, val_examples=3, num_workers=0, device="cpu"
)


def compare(name, build, **options):
    """Four steps under DDP equal two and two more under FSDP. Returns both last checkpoints."""
    whole = SETTINGS.replace(run_dir=root / f"{name}.ddp", max_steps=4)
    halves = SETTINGS.replace(run_dir=root / f"{name}.fsdp", parallel="fsdp", resume=True, schedule_steps=4)
    expected = fit(build(build_device(whole)), data, whole, **options)
    for stop in (2, 4):
        found = fit(build(build_device(halves)), data, halves.replace(max_steps=stop), **options)
    assert losses(found.run.path) == pytest.approx(losses(expected.run.path), abs=1e-5)
    assert found.val_loss == pytest.approx(expected.val_loss, abs=1e-5)
    return found.checkpoint, expected.checkpoint


def check_building_and_saving_in_parts():
    def from_seed(device):
        with device:
            return small_model(seed=3, vocab_size=401)  # which two ranks cannot share evenly

    gather, gathered = Replicated.gather, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "PART_BYTES", 60_000)
        patch.setattr(
            Replicated,
            "gather",
            lambda self, part: (
                gathered.append(sum(4 * t.numel() for t in part.values())) or gather(self, part)
            ),
        )
        parts, dense = compare("seed", from_seed)
    assert max(gathered) <= 60_000 and len(list(parts.glob("model-*.safetensors"))) > 1
    ids = torch.arange(16)[None]
    logits = transformers.AutoModelForCausalLM.from_pretrained(parts)(ids).logits
    torch.testing.assert_close(logits, Transformer.from_pretrained(dense)(ids), atol=1e-4, rtol=0)

    def from_folder(device):
        student, teacher = (Transformer.from_pretrained(parts, device=device) for _ in range(2))
        return Distillation(ternarize(student), teacher, 0.5)

    compare("folder", from_folder)


def check_other_models():
    class WithScale(CrossEntropy):
        def __init__(self, model):
            super().__init__(model)
            self.scale = nn.Parameter(torch.ones(2))

        def forward(self, input_ids, targets):
            return {
                "text": self.cross_entropy(input_ids, targets),
                "own": self.scale.sum() * targets.numel() / 9,
            }

    def plain(_):
        torch.manual_seed(0)
        latest[:] = [nn.Sequential(nn.Embedding(400, 8), nn.Linear(8, 400))]
        return WithScale(latest[0])

    def gpt2(_):
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=400, n_embd=8, n_layer=1, n_head=2)
        )

    latest = []
    compare("plain", plain, on_validation=lambda _: {"first": latest[0](torch.tensor([[1]]))[0, 0, 0]})
    compare("gpt2", gpt2, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))


def check_only_dense_layers_are_gathered_in_bf16(group):
    model, seen = small_model(), []
    model.model.layers[1] = ternarize(small_model()).model.layers[1]
    batch = make_batch(data.train, range(2 * group.rank, 2 * group.rank + 2))
    expected = sum(group.gather(CrossEntropy(model)(**batch.tensors).item())) / 64
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda mlp, _: seen.append(mlp.up_proj.weight.dtype))
    accelerator = Accelerator(torch.device("cpu"), torch.bfloat16, False)
    engine = Engine(CrossEntropy(model), SETTINGS.replace(parallel="fsdp"), accelerator, group)
    assert engine.update(batch, 0.01).loss == pytest.approx(expected, abs=0.02)
    assert seen == [torch.bfloat16, torch.float32]
    with engine.evaluating():  # as a validation hook does
        assert model(batch.tensors["input_ids"]).isfinite().all()
    assert {state["exp_avg"].dtype for state in engine.optimizer.state.values()} == {torch.float32}


with process_group("cpu") as group:
    check_building_and_saving_in_parts()
    check_other_models()
    check_only_dense_layers_are_gathered_in_bf16(group)
