"""What the cases run on: models with random weights, their twins in transformers, and real text."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from forge_lab.benchmarks.harness import Bench
from forge_lab.data.examples import IGNORE, Example, Examples, TrainingData
from forge_lab.data.windows import next_token_data
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.ternary import PROJECTIONS, PackedLinear, TernaryLinear, quantise_weight
from forge_lab.settings import TrainSettings


@torch.no_grad()
def random_model(bench: Bench, config: ModelConfig, dtype: torch.dtype = torch.float32) -> Transformer:
    """Build a model with seeded random weights. They are drawn on the device: a CPU needs a minute for 7B."""
    with torch.device("meta"):
        model = Transformer(config).to(dtype)
    _tie(model.to_empty(device=bench.device))
    generator = torch.Generator(bench.device).manual_seed(bench.workspace.seed)
    for name, weight in model.named_parameters():
        depth = 2 * config.num_hidden_layers if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            weight.normal_(std=0.02 / depth**0.5, generator=generator)
    return model


@torch.no_grad()
def round_weights(model: Transformer) -> Transformer:
    """Round a dense model's projections to three values in place, so that it agrees with its ternary twin."""
    for linear in _projections(model).values():
        codes, scale = quantise_weight(linear.weight)
        linear.weight.copy_(codes * scale)
    return model


def packed_twin(dense: Transformer) -> Transformer:
    """Return a packed ternary copy. It goes a layer at a time, where `ternarize` would make the whole model fp32."""
    with torch.device("meta"):
        twin = Transformer(dense.config)
    twin.load_state_dict(dense.state_dict(), assign=True)
    for name, linear in _projections(twin).items():
        twin.set_submodule(name, PackedLinear(TernaryLinear(linear)))
    twin.config = replace(twin.config, ternary="packed")
    return twin.eval()


def llama_twin(ours: Transformer) -> Any:
    """Return transformers' Llama on the same weight tensors."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with TemporaryDirectory() as folder:
        ours.config.save_pretrained(Path(folder))
        config = LlamaConfig.from_pretrained(folder)
    with torch.device("meta"):
        twin = LlamaForCausalLM(config)
    twin.load_state_dict(ours.state_dict(), assign=True)
    twin.model.rotary_emb = type(twin.model.rotary_emb)(config).to(ours.lm_head.weight.device)
    return _tie(twin)


def liger_patches() -> Callable[[], Any]:
    """Return a context manager that applies Liger-Kernel to transformers. Liger's own patching is permanent."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    owners = (modeling_llama, modeling_llama.LlamaForCausalLM)
    before = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
    apply_liger_kernel_to_llama()
    changes = []
    for owner, name, value in before:
        if vars(owner)[name] is not value:
            changes.append((owner, name, vars(owner)[name]))
            setattr(owner, name, value)

    @contextmanager
    def patched() -> Iterator[None]:
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(patch.object(*change))
            yield

    return patched


def describe(model: Transformer) -> str:
    """Format the model's size, such as "6.7B weights"."""
    count = model.count_parameters()
    return f"{count / 1e9:.2g}B weights" if count >= 1e9 else f"{count / 1e6:.3g}M weights"


@dataclass(frozen=True)
class Shiftable:
    """Examples without their last target, which transformers lacks: it shifts the row to get its targets."""

    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        example = self.examples[index]
        targets = example.targets.copy()
        targets[-1:] = IGNORE
        return Example(example.input_ids, targets)


def real_text(bench: Bench) -> tuple[ModelConfig, TrainingData]:
    """Return the config of the model that is trained, and its data, whose training examples are `Shiftable`."""
    config = bench.size.trained
    data = next_token_data(bench.shards, config.max_position_embeddings, bench.workspace.seed)
    config = replace(config, vocab_size=max(config.vocab_size, data.vocab_size))
    return config, replace(data, train=Shiftable(data.train))


def step_settings(bench: Bench, batch_size: int, grad_accum: int = 1, **more: Any) -> TrainSettings:
    """Return the defaults of `fit` at a constant rate, with `more` applied. The smoke size does not compile."""
    return TrainSettings(
        batch_size=batch_size,
        grad_accum=grad_accum,
        device=bench.device.type,
        dtype="bf16" if bench.dtype == torch.bfloat16 else "fp32",
        seed=bench.workspace.seed,
        compile=False if bench.smoke else None,
        warmup_steps=0,
        min_lr=3e-4,
    ).replace(**more)


def _projections(model: nn.Module) -> dict[str, nn.Linear]:
    linears = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    return {name: layer for name, layer in linears if name.endswith(PROJECTIONS)}


def _tie(model: Any) -> Any:
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


@contextmanager
def stored_model(bench: Bench, shape: ModelConfig | None = None) -> Iterator[Path]:
    """Yield a folder with random weights, by default the large model's, and the tokenizer of the shards."""
    assert bench.shards.tokenizer
    config = replace(
        shape or bench.size.large,
        vocab_size=bench.shards.vocab_size,
        eos_token_id=bench.shards.tokenizer.eos_id,
    )
    with TemporaryDirectory() as scratch:
        random_model(bench, config).save_pretrained(folder := Path(scratch))
        bench.shards.tokenizer.save_pretrained(folder)
        yield folder
