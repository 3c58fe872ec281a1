"""Tensor parallelism: split a model's matrices across torchrun's ranks, which then decode together."""

from pathlib import Path

import torch

from forge_lab.errors import ForgeError
from forge_lab.hardware.processes import process_group
from forge_lab.models.config import ModelConfig
from forge_lab.models.transformer import Attention, Transformer


def load_tensor_parallel(folder: Path, device: torch.device, dtype: torch.dtype) -> Transformer:
    """Read a model into main memory, and move only this rank's shard to the device."""
    with process_group(device.type) as group:
        check_divides(ModelConfig.from_pretrained(folder), group.size)
        return _shard_model(Transformer.from_pretrained(folder, dtype=dtype), device, group.size)


def check_divides(config: ModelConfig, parts: int) -> None:
    """Refuse a model that cannot be split evenly, in whole heads, across `parts` ranks."""
    if config.ternary or config.sub_norms:
        kind = "ternary model" if config.ternary else "model with sub_norms"
        raise ForgeError(f"A {kind} cannot be cut among processes. Decode it in one.")
    counts = {
        "attention heads": config.num_attention_heads,
        "key-value heads": config.num_key_value_heads,
        "MLP features": config.intermediate_size,
    }
    possible = [
        n for n in range(1, config.num_key_value_heads + 1) if not any(c % n for c in counts.values())
    ]
    for what, count in counts.items():
        if count % parts:
            raise ForgeError(
                f"This model's {count:,} {what} cannot be divided among {parts} processes. "
                f"Use one of these numbers of processes: {', '.join(map(str, possible))}."
            )


def _shard_model(model: Transformer, device: torch.device, parts: int) -> Transformer:
    """Shard the model in place, and move this rank's shard to the device. All ranks must then make the same calls.

    Attention is cut by heads and the MLP by features, so each needs one all-reduce. The embedding and the
    head are cut by vocabulary.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}": ColwiseParallel() for name in columns},
        **{f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model.requires_grad_(False), init_device_mesh(device.type, (parts,)), plan)
    for module in model.modules():
        if isinstance(module, Attention):
            module.kv_heads //= parts
    return model.to(device)
