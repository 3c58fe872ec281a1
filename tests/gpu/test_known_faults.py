"""Faults of ROCm and of transformers that are avoided outright, without the check against fp32."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from forge_lab.decoding import generate_batch
from forge_lab.evaluation import Scorer
from forge_lab.evaluation.scorer import continuation_row
from forge_lab.models import block_attention
from forge_lab.models.causal import CausalModel
from forge_lab.recipes.generate import load_model
from forge_lab.settings import GenerateSettings
from forge_lab.training import CrossEntropy

from support import small_model

SHAPE = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
LONG = {"max_position_embeddings": 128}
MODELS = {
    "dense": lambda: small_model(**LONG),
    "grouped heads": lambda: small_model(**LONG, num_key_value_heads=2, qk_norm=True),
    "window": lambda: small_model(**LONG, sliding_window=40),
    "diffusion": lambda: small_model(**LONG, mask_token_id=399),
    "blocks": lambda: small_model(**LONG, mask_token_id=399, block_size=4),
    "phi3": lambda: CausalModel(transformers.Phi3ForCausalLM(transformers.Phi3Config(**SHAPE))),
    "neox": lambda: CausalModel(transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SHAPE))),
}


@pytest.mark.parametrize("kind", MODELS)
def test_keys_and_values_have_equal_strides_on_every_path(pretend, monkeypatch, kind):
    monkeypatch.setenv("FORGE_LAB_CHECK", "never")
    monkeypatch.setattr(block_attention, "SHORTEST_CUT", 64)
    model = MODELS[kind]().to("cuda")
    for length in (1, 48, 64):
        ids = torch.randint(399, (2, length), device="cuda")
        for checkpointing, dtype in ((False, torch.bfloat16), (True, None)):
            model.set_grad_checkpoint(checkpointing)
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = CrossEntropy(model).train()(ids, ids)
            loss.backward()
        with torch.no_grad():
            CrossEntropy(model).eval()(ids, ids)
    model.zero_grad()
    prompts = [list(range(3, 43)), [5]]
    for graph in (True, False):
        for cache in ("none", "prefix", "dual") if kind == "diffusion" else ("exact",):
            generate_batch(model, prompts, GenerateSettings(gen_length=8, graph=graph, cache=cache))
    Scorer(model, None).likelihoods([continuation_row(prompt, [7, 8]) for prompt in prompts])
    assert pretend.counts["flash attention"] + pretend.counts["efficient attention"] > 20
    assert pretend.counts["unequal strides"] == 0


@pytest.mark.parametrize("read_on_import", [False, True])
@pytest.mark.parametrize(("value", "wanted"), [(None, False), ("0", False), ("YES", True)])
def test_kernels_come_from_the_hub_only_for_a_user_who_asks(
    pretend, monkeypatch, tmp_path, value, wanted, read_on_import
):
    def enabled():
        switch = hub_kernels._kernels_enabled
        return switch() if callable(switch) else switch

    transformers.GraniteForCausalLM(transformers.GraniteConfig(**SHAPE)).save_pretrained(tmp_path)
    asked, allowed = [], []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use)
    )
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    if value:
        monkeypatch.setenv("USE_HUB_KERNELS", value)
    model, _ = load_model(tmp_path)
    if read_on_import or not callable(hub_kernels._kernels_enabled):  # as in transformers 5.17
        monkeypatch.setattr(hub_kernels, "_kernels_enabled", True)
    # Some layers fetch a kernel when they are first called.
    model.head.register_forward_hook(lambda *_: allowed.append(enabled()))
    model(torch.tensor([[5]], device="cuda"))
    generate_batch(model, [[5]], GenerateSettings(gen_length=1))
    assert asked == [wanted] and set(allowed) == {wanted}
    assert os.environ.get("USE_HUB_KERNELS") == value


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "None"), ({"LOCAL_RANK": "0"}, "1"), ({"LOCAL_RANK": "1", "HSA_NO_SCRATCH_RECLAIM": "0"}, "0")],
)
def test_a_rank_sets_rccls_variable_before_torch_is_imported(given, expected):
    code = (
        "import os, sys, forge_lab; print(os.environ.get('HSA_NO_SCRATCH_RECLAIM'), 'torch' in sys.modules)"
    )
    environ = {name: value for name, value in os.environ.items() if name != "HSA_NO_SCRATCH_RECLAIM"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environ | given, text=True)
    assert printed.split() == [expected, "False"]
