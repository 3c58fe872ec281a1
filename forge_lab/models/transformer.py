"""A Llama-style transformer: causal, block-causal or bidirectional. Its parameters have Hugging Face's names.

A pass goes from `Transformer` to `Backbone`, and through each `Block` to `Attention` and `SwiGLU`. `project(x, a, b)`
is `[a(x), b(x)]`. `add_rms_norm`, `rope` and `swiglu` use PyTorch, or a Triton kernel that gives the same result.
config.py has the shape, and weights.py the saving and loading.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forge_lab.kernels.attention import cached_attention, repeat_kv, sdpa
from forge_lab.kernels.norm import add_rms_norm
from forge_lab.kernels.rope import rope
from forge_lab.kernels.swiglu import swiglu
from forge_lab.kernels.switch import autocast_type
from forge_lab.models import custom_modules, llada, weights
from forge_lab.models.block_attention import (
    Parts,
    attend_in_parts,
    cut_mask,
    predicting_states,
    training_mask,
)
from forge_lab.models.cache import KVCache as KVCache
from forge_lab.models.cache import LayerCache
from forge_lab.models.config import ModelConfig, training_activations, training_flops
from forge_lab.models.interface import LanguageModel
from forge_lab.models.logits import LazyLogits, chunks_loss, cross_entropy
from forge_lab.models.projections import is_plain, project
from forge_lab.models.ternary import pack, ternarize

Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and sines, each [batch or 1, 1, tokens, head_dim / 2]


class PassLayout(NamedTuple):
    """The positions, RoPE tables and attention mask of a forward pass, which all layers share."""

    positions: Tensor  # [batch or 1, tokens]
    rotation: Rotation
    mask: Tensor | None  # [batch or 1, 1, tokens or 1, keys], true where a token sees a key
    parts: Parts | None = None  # a quicker form of `mask`, when a block-diffusion model trains on long rows


def rope_frequencies(config: ModelConfig, device: torch.device | str = "cpu") -> Tensor:
    """Return the angle by which each pair of a head's features turns from one position to the next: [head_dim / 2]."""
    exponents = torch.arange(0, config.head_dim, 2, device=device).float() / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    if config.rope_scaling is None:
        return frequencies
    # Pairs that turn fewer than `low` times in the original context slow down by `factor`. Those that turn
    # more than `high` times stay as they are, and the ones between are blended.
    factor, low, high, context = config.rope_scaling
    turns = context / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _rotation(positions: Tensor, config: ModelConfig) -> Rotation:
    angles = positions[:, None, :, None].float() * rope_frequencies(config, positions.device)
    return angles.cos(), angles.sin()


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu2": relu2,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": gelu_tanh,
}


def _optional_norm(present: bool, width: int, config: ModelConfig) -> nn.RMSNorm | None:
    return nn.RMSNorm(width, config.rms_norm_eps) if present else None


def _sub_norm(x: Tensor, norm: nn.RMSNorm | None) -> Tensor:
    """Apply BitNet's extra norm, if any. The result keeps the weight's precision, since it is quantised next."""
    return x if norm is None else norm(x.to(norm.weight.dtype))


def _add_and_norm(x: Tensor, update: Tensor | None, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Return x + update, and its norm. One fused kernel does both, unless the norm is swapped or hooked."""
    if type(norm) is nn.RMSNorm and is_plain(norm) and norm.weight is not None and norm.eps is not None:
        return add_rms_norm(x, update, norm.weight, norm.eps)
    x = x if update is None else x + update
    return x, norm(x.float() if autocast_type(x) else x)


class Attention(nn.Module):
    """Multi-head or grouped-query self-attention, with RoPE."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim, self.bidirectional = layer, config.head_dim, config.bidirectional
        width = config.hidden_size
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.grouped = kv_width != q_width
        self.kv_heads = config.num_key_value_heads  # tensor parallelism lowers this to the rank's share
        self.q_proj = nn.Linear(width, q_width, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, kv_width, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, kv_width, bias=config.qkv_bias)
        self.o_proj = nn.Linear(q_width, width, bias=False)
        self.q_norm = _optional_norm(config.qk_norm, config.head_dim, config)
        self.k_norm = _optional_norm(config.qk_norm, config.head_dim, config)
        self.attn_sub_norm = _optional_norm(config.sub_norms, q_width, config)

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}, bidirectional={self.bidirectional}"

    def forward(self, x: Tensor, layout: PassLayout, cache: LayerCache | None) -> Tensor:
        """Map [batch, tokens, width] to the same shape."""
        q, k, v = (
            projected.unflatten(-1, (-1, self.head_dim))
            for projected in project(x, self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None:
            q = _add_and_norm(q, None, self.q_norm)[1]
        if self.k_norm is not None:
            k = _add_and_norm(k, None, self.k_norm)[1]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [batch, heads, tokens, head_dim]
        q, k = rope(q, *layout.rotation), rope(k, *layout.rotation)
        if cache is not None:
            k, v = cache.store(k, v, layout.positions)
        attended = self._attend(q, k, v, layout, cached=cache is not None)
        return self.o_proj(_sub_norm(attended.transpose(1, 2).flatten(2), self.attn_sub_norm))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: PassLayout, *, cached: bool) -> Tensor:
        """Return softmax(q kᵀ / √head_dim) v under the layout's mask, as [batch, heads, tokens, head_dim]."""
        mask = layout.mask
        # A flag rather than a mask lets SDPA use flash attention.
        # Test the length first: under torch.compile it is symbolic, and `and` turns it into the bool that SDPA needs.
        causal = q.shape[2] > 1 and mask is None and not self.bidirectional
        if cached and not causal:
            return cached_attention(q, k, v, mask)
        grouped = self.grouped and mask is None
        if self.grouped and not grouped:
            k, v = repeat_kv(k, v, q.shape[1])
        if mask is not None and layout.parts is not None:
            return attend_in_parts(q, k, v, layout.parts)
        return sdpa(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


class SwiGLU(nn.Module):
    """The gated MLP: down(act_fn(gate(x)) * up(x)). The activation is SiLU unless the config names another."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.act_fn = _ACTIVATIONS[config.hidden_act]
        self.ffn_sub_norm = _optional_norm(config.sub_norms, config.intermediate_size, config)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj)
        hidden = swiglu(gate, up) if self.act_fn is F.silu else self.act_fn(gate) * up
        return self.down_proj(_sub_norm(hidden, self.ffn_sub_norm))


class Block(nn.Module):
    """Attention, then the MLP. Each reads the normed residual stream, and adds its result to it."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config)

    def forward(self, x: Tensor, layout: PassLayout, cache: LayerCache | None) -> Tensor:
        """Map the residual stream, [batch, tokens, width], to the same shape."""
        _, normed = _add_and_norm(x, None, self.input_layernorm)
        x, normed = _add_and_norm(x, self.self_attn(normed, layout, cache), self.post_attention_layernorm)
        return x + self.mlp(normed)


class Backbone(nn.Module):
    """The embedding, the blocks and the last norm: everything but the head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.grad_checkpoint = False
        # On "meta", a random table would import the compiler, which takes longer than a short job.
        table = torch.zeros(config.embedding_rows, config.hidden_size)
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        if not table.is_meta:
            self.embed_tokens.reset_parameters()
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def extra_repr(self) -> str:
        config = self.config
        reach = f"block_size={config.block_size}" if config.block_size else f"window={config.sliding_window}"
        return f"rope_theta={config.rope_theta:g}, rope_scaling={config.rope_scaling}, {reach}"

    def forward(
        self,
        input_ids: Tensor,
        *,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        layers: Sequence[Callable[..., Tensor]] | None = None,
        clean_ids: Tensor | None = None,
    ) -> Tensor:
        """Map ids [batch, tokens] to hidden states [batch, tokens, width].

        Args:
            input_ids: [batch, tokens].
            cache: The keys and values of earlier tokens, when decoding.
            positions: [batch or 1, tokens]. By default they follow the tokens in `cache`, or start at 0.
            visible: [batch, keys], false for padding. Or the whole attention mask, [batch, tokens, keys].
            layers: Run in place of `self.layers`. Decoding passes compiled ones.
            clean_ids: `input_ids` before masking. With them, a block-diffusion model computes each block as if the
                earlier blocks were finished: see block_attention.py. Other models ignore them.
        """
        start, count = cache.length if cache else 0, input_ids.shape[1]
        if positions is None:
            positions = torch.arange(start, start + count, device=input_ids.device)[None]
        block_size = None if clean_ids is None else self.config.block_size
        if clean_ids is not None and block_size:
            input_ids = torch.cat([input_ids, clean_ids], dim=1)
        layout = self._layout(positions, cache, visible, block_size)

        x = self.embed_tokens(input_ids)
        # Keep the residual stream in bf16, but never in fp16, which overflows.
        if autocast_type(x) == torch.bfloat16:
            x = x.bfloat16()
        blocks: Iterable[Callable[..., Tensor]] = self.layers if layers is None else layers
        for number, block in enumerate(blocks):
            if self.grad_checkpoint and self.training and cache is None:
                x = checkpoint(block, x, layout, None, use_reentrant=False)
            else:
                x = block(x, layout, None if cache is None else cache.layer(number))
        if cache and not cache.in_place:
            cache.length += count
        if block_size:
            x = predicting_states(x, positions, block_size, self.config.shifted_logits)
        return _add_and_norm(x, None, self.norm)[1]

    def _layout(
        self, positions: Tensor, cache: KVCache | None, visible: Tensor | None, block_size: int | None
    ) -> PassLayout:
        """Build the mask and RoPE's tables. With `block_size`, they cover a noised row and then its clean row."""
        mask: Tensor | None
        if visible is not None and visible.ndim == 3:
            mask, visible = visible[:, None], None
        elif block_size:
            mask = training_mask(positions, block_size)
            positions, visible = positions.repeat(1, 2), None if visible is None else visible.repeat(1, 2)
        else:
            mask = self._causal_mask(positions, cache)
        if visible is not None:
            mask = visible[:, None, None] if mask is None else mask & visible[:, None, None]
        parts = cut_mask(mask, block_size) if mask is not None and block_size else None
        return PassLayout(positions, _rotation(positions, self.config), mask, parts)

    def _causal_mask(self, positions: Tensor, cache: KVCache | None) -> Tensor | None:
        """Return which keys each token sees, [batch or 1, 1, tokens, keys], or None if SDPA needs no mask."""
        if size := self.config.block_size:
            keys = torch.arange(cache.keys.shape[3], device=positions.device)[None] if cache else positions
            return keys[:, None, None, :] // size <= positions[:, None, :, None] // size
        if self.config.bidirectional:
            return None
        start, count, window = cache.length if cache else 0, positions.shape[1], self.config.sliding_window
        if cache and cache.in_place:
            length = cache.keys.shape[3]
        elif (start and count > 1) or (window and start + count > window):
            length = start + count  # is_causal has no window, and ignores the cached tokens' offset
        else:
            return None
        keys, queries = torch.arange(length, device=positions.device), positions[:, None, :, None]
        return (keys <= queries) & (keys > queries - window) if window else keys <= queries


class Transformer(LanguageModel):
    """The language model: a `Backbone` and a linear head.

    Args:
        config: Its shape.
        seed: Seeds the initial weights.
    """

    def __init__(self, config: ModelConfig, *, seed: int = 0) -> None:
        super().__init__()
        self.config = config
        self._origin: int | Path = seed  # where `fill_weights` gets the weights: a seed or a folder
        device = torch.empty(0).device  # torch 2.6's get_default_device ignores `with torch.device(...)`
        with torch.device("meta"):  # holds no values, so those set in a layer's __init__ are lost
            self.model = Backbone(config)
            self.lm_head = nn.Linear(config.hidden_size, config.embedding_rows, bias=False)
            weights.check_initial_weights(self)
            if config.ternary:
                ternarize(self, sub_norms=config.sub_norms)
            if config.ternary == "packed":
                pack(self)
        self._allocate(device)
        if device.type != "meta":
            self._initialise(seed)

    def forward(
        self,
        input_ids: Tensor,
        targets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        cache: KVCache | None = None,
        lazy: bool = False,
        **options: Any,
    ) -> Tensor:
        """Map ids [batch, tokens] to logits [batch, tokens, vocabulary], or with `targets` to their summed loss.

        Args:
            input_ids: [batch, tokens].
            targets: [batch, tokens]: the id to predict at each position, or -100 for none.
            weights: [batch, tokens]: a factor on each target's loss.
            cache: The keys and values of earlier tokens, when decoding.
            lazy: Return `LazyLogits`, for a caller that needs few of them.
            **options: `positions`, `visible`, `layers` and `clean_ids`: see `Backbone.forward`.
        """
        if targets is not None:
            lazy, options = True, self.training_inputs(input_ids, targets) | options
        hidden = self.model(input_ids, cache=cache, **options)
        logits = LazyLogits.of(self.lm_head, hidden) if lazy else self.lm_head(hidden)
        # A change to `logits` here, such as a soft cap, reaches training, scoring and decoding.
        return logits if targets is None else cross_entropy(logits, targets, weights)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    @property
    def end_ids(self) -> list[int]:
        return list(self.config.end_ids)

    @property
    def is_diffusion(self) -> bool:
        return self.config.bidirectional

    def training_inputs(self, input_ids: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the keyword arguments that `forward` needs to predict `targets` [batch, tokens] from `input_ids`.

        That is `clean_ids` for a block-diffusion model, and nothing for any other.
        """
        if not self.config.block_size:
            return {}
        answers = targets.roll(1, dims=1) if self.config.shifted_logits else targets
        masked = (input_ids == self.config.mask_token_id) & (answers >= 0)
        return {"clean_ids": torch.where(masked, answers, input_ids)}

    @torch.no_grad()
    def _initialise(self, seed: int) -> None:
        """Draw random weights on the CPU, so that a seed gives the same model on every device.

        A layer that needs other values defines `set_initial_weights`, which is called afterwards.
        """
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if weight.ndim == 1:
                weight.fill_(0.0 if name.endswith(".bias") else 1.0)
                continue
            std = 0.02
            if name.endswith(("o_proj.weight", "down_proj.weight")):  # these add up along the residual stream
                std /= (2 * self.config.num_hidden_layers) ** 0.5
            weight.copy_(std * torch.randn(weight.shape, generator=generator, device="cpu"))
        for module in self.modules():
            getattr(module, "set_initial_weights", lambda: None)()

    def _allocate(self, device: torch.device | str) -> None:
        self._apply(lambda x: torch.empty(x.shape, dtype=x.dtype, device=device))  # `to_empty` imports sympy
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    # Saving, loading and measuring. None of this is part of a forward pass.

    @classmethod
    def from_pretrained(
        cls,
        folder: str | Path,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        narrow: bool = False,
    ) -> Transformer:
        """Load one of our checkpoints, or a Hugging Face Llama, Mistral, Qwen, BitNet or diffusion model.

        Args:
            folder: Holds config.json and the weights. A subclass's checkpoint loads through that subclass. For
                one with swapped modules, see `load_built`.
            device: On "meta", no weights are read until `fill_weights` is called.
            dtype: Of the weights.
            narrow: On a CPU, leave fp32 matrices that are stored in bf16 at that width: see `NarrowWeight`.
        """
        config, on_meta = weights.config_for_weights(Path(folder)), torch.device(device).type == "meta"
        if cls is Transformer or on_meta:
            with torch.device("meta"):
                model = cls(config).to(dtype)
            model._allocate(device)
        else:  # a subclass may compute tensors that no checkpoint holds
            model = cls(config).to(device, dtype)
        weights.check_modules(model, Path(folder), allow_standard=True)
        model._origin = Path(folder)
        if not on_meta:
            weights.load_weights(model, Path(folder), narrow=narrow)
        return model.eval()

    @staticmethod
    def from_weights(config: ModelConfig, weight_of: Callable[[str], Tensor]) -> Transformer:
        """Build a model for inference around existing tensors. `weight_of` maps a parameter's name to its tensor."""
        with torch.device("meta"):
            model = Transformer(config)
        state = {name: weight_of(name) for name, _ in model.named_parameters()}
        state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
        model.load_state_dict(state, assign=True)
        return model.eval()

    def fill_weights(self) -> None:
        """Draw or load the weights of a model that was built on the device "meta", and has since been allocated."""
        if isinstance(self._origin, Path):
            weights.load_weights(self, self._origin)
        else:
            self._initialise(self._origin)

    def save_pretrained(self, folder: str | Path, *, with_weights: bool = True) -> None:
        """Write a Hugging Face folder. Without `with_weights`, the caller writes `stored_weights()`, as FSDP does."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        hooks = custom_modules.find_hooks(self)
        if hooks and with_weights:  # a sharded model cannot be run by one rank, so all of its hooks count
            ids = torch.arange(8, device=self.device).view(2, 4) % self.vocab_size
            hooks = {} if custom_modules.hooks_only_watch(self, ids) else hooks
        self.config.save_pretrained(
            Path(folder), self.custom_modules() | hooks, getattr(self, custom_modules.BUILT_FROM, None)
        )
        if with_weights:
            weights.save_tensors(self.stored_weights(), Path(folder))

    def stored_weights(self) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers, under the names that `save_pretrained` gives them."""
        as_llada = self.config.model_type == llada.MODEL_TYPE and not self.custom_modules()
        tensors = weights.first_names(weights.named_tensors(self))
        return {llada.tensor_name(name) if as_llada else name: tensor for name, tensor in tensors.items()}

    def load_weights(self, folder: str | Path) -> None:
        """Copy in the weights from `folder`, which must have this model's config and custom modules."""
        weights.check_config(self, Path(folder))
        weights.check_modules(self, Path(folder), allow_standard=False)
        weights.load_weights(self, Path(folder))

    def custom_modules(self) -> dict[str, str]:
        """Describe, by name, each module that differs from what `Transformer(self.config)` builds."""
        with torch.device("meta"):
            standard = Transformer(self.config)
        return custom_modules.find_custom_modules(self, standard)

    def update_config(self, **changes: Any) -> None:
        """Change fields that need no new weights, such as `max_position_embeddings` or `rope_theta`."""
        self.config = self.model.config = replace(self.config, **changes)

    def add_tokens(self, ids: Sequence[int]) -> None:
        """Give new token `ids` a row in the embedding and the head, which grow if they are too short."""
        weights.add_token_rows(self, ids)

    def set_grad_checkpoint(self, enabled: bool) -> None:
        """Turn on or off the recomputation of each block's activations in the backward pass."""
        self.model.grad_checkpoint = enabled

    def count_parameters(self) -> int:
        """Count the weights. A tied head counts once."""
        return sum(weight.numel() for weight in self.parameters())

    def flops_per_token(self, context: int) -> int:
        """Return the FLOPs of a forward and a backward pass per token, in rows of `context` tokens."""
        return training_flops(self.config, self.count_parameters(), context)

    def activations_per_token(self) -> int:
        """Return a lower bound on the activations that an eager training pass stores per token."""
        return training_activations(
            self.config, self.model.grad_checkpoint, full_logits=not chunks_loss(self)
        )
