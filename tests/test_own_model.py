"""A researcher's own model goes through every command's function as the standard one does."""

import pytest
import torch
import transformers
from torch import nn

import forge_lab as fl
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.ternary import ternary_layers
from forge_lab.models.transformer import Block, SwiGLU

from support import losses, write_jsonl

SMALL = {
    "max_steps": 2,
    "grad_accum": 1,
    "batch_size": 2,
    "val_examples": 4,
    "num_workers": 0,
    "log_every": 1,
}
SMALL |= {"device": "cpu"}


class SquaredReluMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.down_proj(self.up_proj(x).relu().square())


class BilinearMLP(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.up_proj(x))


class Capped(Transformer):
    def forward(self, input_ids, **options):
        return 0.5 * torch.tanh(super().forward(input_ids, **options) / 0.5)


class Recurrent(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(vocab_size, 16), nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, vocab_size)

    def forward(self, input_ids):
        return self.head(self.gru(self.embedding(input_ids))[0])


def swapped(model):
    for block in model.model.layers:
        block.mlp = SquaredReluMLP(model.config.hidden_size)
    return model


def bilinear(model):
    for block in model.model.layers:
        block.mlp = BilinearMLP(block.mlp)
    return model


def edited_gpt2():
    config = transformers.GPT2Config(
        vocab_size=400, n_embd=16, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.h[0].mlp = SquaredReluMLP(16)
    return model


BUILDERS = {
    "swapped": swapped,
    "subclass": lambda model: Capped(model.config),
    "plain": lambda model: Recurrent(model.vocab_size),
    "plain, without an argument": lambda: Recurrent(400),
    "transformers": edited_gpt2,
}


@pytest.fixture(scope="module", params=BUILDERS)
def trained(request, shards, tmp_path_factory):
    """The result of pretraining, the builder, and the flags that it was trained with."""
    build, flags = BUILDERS[request.param], SMALL | {"data_dir": shards.path, "depth": 1, "context": 32}
    flags |= {"schedule_steps": 4}
    return fl.pretrain(run_dir=tmp_path_factory.mktemp("own"), build=build, **flags), build, flags


def logits(llm, ids):
    with torch.no_grad():
        return llm.model.eval()(torch.tensor([ids]))[0]


def test_it_is_sampled_scored_and_chatted_with(trained):
    result, build, _ = trained
    mine = fl.load(result.run.path, build=build, device="cpu")
    ids = [5, 6, 7]
    for _ in range(4):
        ids.append(logits(mine, ids)[-1].argmax().item())
    assert fl.generate(mine, prompt_ids=ids[:3], gen_length=4).tokens == ids[3:]
    assert fl.chat(mine, gen_length=2).send("a") == fl.chat(result.run.path, build=build, gen_length=2).send(
        "a"
    )
    by_name = fl.eval(result.run.path, build=build, limit=1, context=32).scores
    evaluation = fl.eval(mine, limit=1, context=32)
    assert (
        by_name and evaluation.scores == by_name and f"{by_name[0].metric}: {by_name[0]}" in str(evaluation)
    )


def test_it_is_never_loaded_into_another_model(trained, tmp_path):
    result, _, flags = trained
    with pytest.raises(fl.ForgeError, match="build"):
        fl.load(result.run.path)
    with pytest.raises(fl.ForgeError):
        fl.load(result.run.path, build=lambda model: model)
    with pytest.raises(fl.ForgeError, match="build"):
        fl.pretrain(run_dir=tmp_path, init=result.run.path, data_dir=flags["data_dir"], **SMALL)
    for other in (None, lambda model: model):
        with pytest.raises(fl.ForgeError):
            fl.pretrain(run_dir=result.run.path, extra_steps=1, build=other, device="cpu")
    assert len(losses(result.run.path)) == 2


def test_it_resumes_exactly(trained, tmp_path):
    result, build, flags = trained
    fl.pretrain(run_dir=tmp_path / "parts", build=build, **flags | {"max_steps": 1})
    fl.pretrain(run_dir=tmp_path / "parts", build=build, extra_steps=1, device="cpu")
    assert losses(tmp_path / "parts") == losses(result.run.path)


@pytest.mark.parametrize("in_memory", [False, True])
def test_it_is_trained_further(trained, tmp_path, in_memory):
    result, build, flags = trained
    start, how = result.run.path, {"build": build}
    if in_memory:
        start, how = fl.load(start, build=build), {}
    before = logits(fl.load(result.run.path, build=build), [5, 6])
    more = fl.pretrain(
        run_dir=tmp_path / "more", init=start, data_dir=flags["data_dir"], context=32, **how, **SMALL
    )
    assert more.run.rows("val_loss")[0]["val_loss"] == pytest.approx(result.val_loss, rel=1e-5)
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"instruction": f"{n}", "output": "x"} for n in range(20)])
    tuned = fl.tune(run_dir=tmp_path / "tuned", model=start, dataset=chats, full=True, **how, **SMALL)
    first, *_, last = (row["val_loss"] for row in tuned.run.rows("val_loss"))
    assert last < first and fl.chat(tuned.run.path, build=build, gen_length=2).send("1") is not None
    assert fl.tune(run_dir=tuned.run.path, extra_steps=1, build=build, device="cpu").step == 3
    with pytest.raises(fl.ForgeError, match="Set full"):
        fl.tune(run_dir=tmp_path / "lora", model=start, dataset=chats, **how, **SMALL)
    if in_memory:
        torch.testing.assert_close(logits(start, [5, 6]), before, rtol=0, atol=0)


def test_a_builder_changes_a_standard_model_that_a_job_starts_from(shards, tmp_path):
    flags = SMALL | {"data_dir": shards.path, "context": 32}
    dense = fl.pretrain(run_dir=tmp_path / "dense", depth=1, **flags)
    for job in (fl.pretrain, fl.qat):
        result = job(run_dir=tmp_path / job.__name__, init=dense.run.path, build=bilinear, **flags)
        assert job(run_dir=result.run.path, extra_steps=1, build=bilinear, device="cpu").step == 3
        assert isinstance(fl.load(result.run.path, build=bilinear).model.model.layers[0].mlp, BilinearMLP)
    config = ModelConfig.from_pretrained(dense.checkpoint)
    same = fl.pretrain(
        run_dir=tmp_path / "same", init=dense.run.path, build=lambda: Transformer(config), **flags
    )
    assert same.run.rows("val_loss")[0]["val_loss"] == pytest.approx(dense.val_loss, rel=1e-5)


def deeper(model):
    count = len(model.model.layers)
    model.update_config(num_hidden_layers=count + 1)
    model.model.layers.append(Block(model.config, count))
    return model


def drawn_again(model):
    model.model.layers[0].mlp = SwiGLU(model.config)
    return model


@pytest.mark.parametrize(
    ("build", "layers"), [(deeper, 2), (drawn_again, 1), (lambda model: swapped(deeper(model)), 2)]
)
def test_a_builder_is_applied_once_however_often_it_is_given(shards, tmp_path, build, layers):
    flags = SMALL | {"data_dir": shards.path, "context": 32, "build": build}
    fl.pretrain(run_dir=tmp_path / "first", depth=1, **flags)
    first = fl.pretrain(run_dir=tmp_path / "first", extra_steps=1, build=build, device="cpu")
    more = fl.pretrain(run_dir=tmp_path / "more", init=first.run.path, **flags)
    assert more.run.rows("val_loss")[0]["val_loss"] == pytest.approx(first.val_loss, rel=1e-5)
    ternary = fl.qat(run_dir=tmp_path / "ternary", init=more.run.path, **flags)
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"instruction": f"{n}", "output": "x"} for n in range(20)])
    tuned = fl.tune(
        run_dir=tmp_path / "tuned", model=more.run.path, dataset=chats, full=True, build=build, **SMALL
    )
    for result in (first, more, ternary, tuned):
        model = fl.load(result.run.path, build=build).model
        assert len(model.model.layers) == layers
        assert ("model.layers.0.mlp.down_proj" in ternary_layers(model)) == (result is ternary)


def test_it_trains_in_two_processes(shards, tmp_path):
    flags = SMALL | {"data_dir": shards.path, "depth": 1, "context": 32, "grad_accum": 2}
    for nproc in (1, 2):
        fl.pretrain(
            run_dir=tmp_path / str(nproc),
            build=lambda model: Recurrent(model.vocab_size),
            nproc=nproc,
            **flags,
        )
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), rel=1e-4)
