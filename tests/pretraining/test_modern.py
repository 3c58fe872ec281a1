import json
import math

import pytest
import torch
import transformers

from forge_lab import ForgeError
from forge_lab.models import Transformer
from forge_lab.recipes import modern, pretrain
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import PretrainSettings
from forge_lab.training import fit, memory
from forge_lab.training.optimizers import learning_rate
from forge_lab.training.plan import with_suitable_embedding_rate

from support import losses, small_model

MODERN = PretrainSettings(recipe="modern", config="tiny", max_steps=200, synthetic=True, device="cpu")


def test_it_learns_sooner_than_adamw_and_stays_a_llama(pretrained, shards):
    flags = ["--depth", 1, "--data_dir", shards.path, "--max_steps", 60, "--schedule_steps", 60]
    run = pretrained("modern", *flags, "--recipe", "modern")
    first, last = (row["val_loss"] for row in run.rows("val_loss"))
    assert first == pytest.approx(math.log(shards.vocab_size))  # the head starts at zero
    for rate in (3e-3, 1e-2):
        classic = pretrained(
            f"adamw_{rate}", *flags, "--recipe", "classic", "--max_lr", rate, "--warmup_steps", 6
        )
        assert last < classic.rows("val_loss")[-1]["val_loss"] - 0.1
    theirs = transformers.AutoModelForCausalLM.from_pretrained(run.latest_checkpoint())
    assert type(theirs) is transformers.LlamaForCausalLM
    ids = torch.arange(30)[None]
    torch.testing.assert_close(Transformer.from_pretrained(run.latest_checkpoint())(ids), theirs(ids).logits)


@pytest.mark.parametrize("objective", ["autoregressive", "diffusion"])
def test_a_run_resumes_exactly_with_the_rates_that_it_began_with(pretrained, shards, objective):
    flags = ["--recipe", "modern", "--depth", 1, "--data_dir", shards.path, "--objective", objective]
    whole = pretrained("whole", *flags, "--schedule_steps", 100, "--max_steps", 6)
    pretrained("parts", *flags, "--schedule_steps", 100, "--max_steps", 3)
    parts = pretrained("parts", "--resume", "--max_steps", 6)
    assert losses(parts.path) == losses(whole.path)


def test_fit_refuses_the_recipes_name_without_its_rates(tmp_path):
    settings = MODERN.replace(run_dir=tmp_path / "run", max_lr=1e-3)
    data = pretrain.load_data(settings)
    with pytest.raises(ForgeError, match=r"pretrain\.resolve"):
        fit(pretrain.build_model(settings, data), data, settings)
    assert not settings.run_dir.exists()


def test_the_initial_weights_are_the_same_when_they_are_filled_in_later():
    model = modern.initialise(small_model(tie_word_embeddings=False))
    zero = {name.split(".")[-2] for name, weight in model.named_parameters() if not weight.any()}
    assert zero == {"o_proj", "down_proj", "lm_head"}
    assert model.model.embed_tokens.weight.std().item() == pytest.approx(1, abs=0.03)
    with torch.device("meta"):
        later = modern.initialise(small_model(tie_word_embeddings=False))
    later.to_empty(device="cpu").fill_weights()
    torch.testing.assert_close(later.state_dict(), model.state_dict())
    assert not later.custom_modules()


def test_it_sets_its_own_schedule_and_gives_way_to_the_user():
    settings = pretrain.resolve(MODERN)
    assert pretrain.resolve(settings) == settings
    rates = [learning_rate(step, settings) / settings.max_lr for step in (3, 6, 70, 200)]
    assert rates == pytest.approx([0.5, 1, 1, 0.03], abs=1e-3)
    halved = pretrain.resolve(MODERN.replace(max_lr=settings.max_lr / 2, warmup_steps=9))
    assert (halved.embedding_lr, halved.warmup_steps) == (settings.embedding_lr / 2, 9)
    assert halved.min_lr == pytest.approx(settings.min_lr / 2, rel=0.01)


def test_muon_is_quick_only_in_a_small_step():
    assert pretrain.resolve(MODERN).quick_muon
    assert not pretrain.resolve(MODERN.replace(grad_accum=9)).quick_muon


def test_the_command_of_an_earlier_release_still_opens_its_run(tmp_path):
    given = MODERN.replace(run_dir=tmp_path, max_steps=1, context=8, num_workers=0, val_examples=2)
    then = {"norm_lr": None, "adam_beta1": 0.9, "adam_beta2": 0.95, "quick_muon": False}
    first = pretrain.pretrain(given.replace(**then))
    record = first.run.record()
    record["settings"] = {name: value for name, value in record["settings"].items() if name not in then}
    first.run.record_path.write_text(json.dumps(record))
    assert pretrain.pretrain(given).checkpoint == first.checkpoint
    assert pretrain.resolve(given.replace(resume=True)).given().items() >= then.items()


def test_a_tied_embedding_keeps_the_scale_and_the_rate_of_a_head():
    settings = pretrain.resolve(MODERN.replace(tie_embeddings=True))
    model = pretrain.build_model(settings, pretrain.load_data(settings))
    assert settings.embedding_lr is None
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.03)


def test_a_tied_embedding_gets_the_rate_that_the_user_gives():
    settings = pretrain.resolve(MODERN.replace(tie_embeddings=True, embedding_lr=0.05, run_dir="unused"))
    assert with_suitable_embedding_rate(settings, small_model()).embedding_lr == 0.05


@pytest.mark.parametrize("recipe", ["classic", "modern"])
def test_init_keeps_its_weights_and_only_a_large_embedding_gets_its_own_rate(tmp_path, recipe):
    usual, large = (
        small_model(tie_word_embeddings=False),
        modern.initialise(small_model(tie_word_embeddings=False)),
    )
    for model in (usual, large):
        model.save_pretrained(tmp_path)
        settings = pretrain.resolve(
            PretrainSettings(init=tmp_path, recipe=recipe, synthetic=True, max_lr=1e-3)
        )
        assert settings.embedding_lr == (0.03 if model is large else None)
        built = pretrain.build_model(settings, pretrain.load_data(settings))
        torch.testing.assert_close(built.state_dict(), model.state_dict())


def test_it_is_the_default_with_and_without_a_preset(tmp_path):
    given, workspace = PretrainSettings(synthetic=True, device="cpu"), Workspace(tmp_path, "smoke")
    chosen = pretrain.resolve(given, workspace)
    assert (chosen.recipe, chosen.optimizer, chosen.compile) == ("modern", "muon", False)
    assert (pretrain.resolve(given).recipe, pretrain.resolve(given).optimizer) == ("modern", "muon")
    for where in (workspace, None):
        adamw = pretrain.resolve(given.replace(optimizer="adamw", config=chosen.config), where)
        assert (adamw.recipe, adamw.max_lr) == ("classic", 1.56e-3)  # 0.025 / sqrt(width), at a width of 256


def test_a_preset_fits_its_batch_to_the_card_unless_the_user_chose_one(tmp_path, monkeypatch):
    monkeypatch.setattr("forge_lab.hardware.pick_device", lambda name: torch.device("cuda"))
    given, workspace, sizes = PretrainSettings(synthetic=True), Workspace(tmp_path, "gpu"), []
    for gigabytes in (8, 192):
        monkeypatch.setattr(memory, "_capacity", lambda device, gigabytes=gigabytes: gigabytes * 10**9)
        settings = pretrain.resolve(given, workspace)
        assert settings.examples_per_step == 64
        sizes.append(settings.batch_size)
    assert sizes[0] < 8 < sizes[1]
    assert pretrain.resolve(given.replace(batch_size=2), workspace).batch_size == 2


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize("optimizer", [None, "muon"])
def test_a_preset_leaves_a_run_of_release_0_1_as_it_was(tmp_path, resume, optimizer):
    given = PretrainSettings(synthetic=True, device="cpu", max_steps=1, context=8, num_workers=0)
    workspace = Workspace(tmp_path, "smoke")
    then = given.replace(recipe="classic", optimizer=optimizer or "adamw", val_examples=32)
    first = pretrain.pretrain(pretrain.resolve(then, workspace))
    record = first.run.record()
    for name in (
        "recipe",
        "val_examples",
        "embedding_lr",
        "decay_share",
        *([] if optimizer else ["optimizer"]),
    ):
        del record["settings"][name]
    del record["planned"]
    (first.run.path / "run.json").write_text(json.dumps(record))
    again = pretrain.resolve(given.replace(resume=resume), workspace)
    assert (again.recipe, again.optimizer) == ("classic", optimizer or "adamw")
    assert pretrain.pretrain(again).checkpoint == first.checkpoint
