"""Exporting through transformers: an adapter is merged into its base, which gives a model that needs no PEFT."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from forge_lab.errors import ForgeError
from forge_lab.models.adapter import Adapter, merge_adapter
from forge_lab.models.causal import CausalModel, load_network, read_config
from forge_lab.models.files import ModelFiles
from forge_lab.recipes.loading import adapter_tokenizer, add_taught_end_ids, base_of, tokenizer_of

FP32_UP_TO = 4e9  # bytes of a base's files. 16 bits round part of an adapter away, but fp32 doubles the size.
PROBE_TOKENS = 16


@torch.no_grad()
def merge(folder: Path, out: Path, trust_remote_code: bool) -> tuple[str, list[str]]:
    """Write the model in `folder` to `out`, merging an adapter into its base, and check the result.

    Returns a description of what was written, and the names of the tensors that differ when it is read back.
    Raises `ForgeError` if its logits differ from those before the merge.

    Args:
        folder: An adapter, or any model that transformers loads.
        out: An empty folder.
        trust_remote_code: Run the Python code that comes with the model.
    """
    files, cpu = ModelFiles.open(folder), torch.device("cpu")
    adapter = Adapter.open(folder) if files.is_adapter else None
    base = base_of(adapter) if adapter else files
    config = read_config(base, trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise ForgeError(
            f"{base.name} is stored quantised, so it cannot be rewritten. Use {folder} as it is."
        )
    dtype = torch.float32 if adapter and base.size <= FP32_UP_TO else config.dtype or torch.bfloat16
    if adapter:
        tokenizer = adapter_tokenizer(adapter, base, trust_remote_code)
        model = CausalModel(
            adapter.load(base, cpu, dtype, use_4bit=False, trust_remote_code=trust_remote_code)
        )
        add_taught_end_ids(model, tokenizer)
        layout = f"an adapter merged into {'the unquantised base' if adapter.use_4bit else 'its base'}"
    else:
        tokenizer = tokenizer_of(folder, trust_remote_code)
        model = CausalModel(load_network(base, cpu, dtype, trust_remote_code=trust_remote_code))
        layout = config.model_type
    probe = torch.linspace(0, model.vocab_size - 1, min(PROBE_TOKENS, model.context)).long()[None]
    logits = model(probe).float()
    if adapter:
        model.network = merge_adapter(model.network)
    model.save_pretrained(out)
    if tokenizer:
        tokenizer.save_pretrained(out)
    expected = _digests(model.network)
    del model  # or it would be in memory twice

    written = CausalModel(load_network(ModelFiles.open(out), cpu, dtype, trust_remote_code=trust_remote_code))
    error = float((written(probe).float() - logits).norm() / logits.norm())
    if not error <= (1e-3 if dtype == torch.float32 else 0.1):  # 16 bits round differently once merged
        raise ForgeError(
            f"Read back, the export's logits differ from the model's by {error:.1%}, so it was not kept. "
            f"Use {folder} as it is."
        )
    found = _digests(written.network)
    differing = [name for name in expected | found if expected.get(name) != found.get(name)]
    return f"{layout}, {str(dtype).removeprefix('torch.')}", differing


def _digests(network: Any) -> dict[str, bytes]:
    return {
        name: hashlib.sha256(weight.detach().flatten().view(torch.uint8).numpy().tobytes()).digest()
        for name, weight in network.named_parameters()
    }
