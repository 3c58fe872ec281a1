"""A transformer's shape, under the names of a Hugging Face config.json; what it costs; and our named sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from forge_lab.checksums import is_plain_checkpoint
from forge_lab.data.conversations.chat import CONFIG_FILE as CONFIG_FILE
from forge_lab.data.conversations.chat import GENERATION_FILE, declared_end_ids
from forge_lab.errors import ForgeError, suggestion
from forge_lab.models import custom_modules, diffusion_families, families, llada
from forge_lab.models.families import Form, RopeScaling
from forge_lab.models.families import OtherArchitectureError as OtherArchitectureError
from forge_lab.storage import read_json, write_json

ACTIVATIONS = ("silu", "relu2", "relu", "gelu", "gelu_pytorch_tanh")
PLAIN_TYPE = "forge_lab_module"  # the model_type of a user's module that is neither ours nor transformers'
_ADDED_OPTIONS = "added_options"  # a key of config.json


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The shape of a Llama-style transformer: a Llama, Mistral, Qwen2, Qwen3, BitNet or a mix of them.

    With a `mask_token_id` it is a diffusion model. Its attention is then bidirectional (only inside blocks, with
    `block_size`), and its logits predict each position's own token (the next one, with `shifted_logits`).
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    head_size: int | None = None  # None divides hidden_size among the heads. `head_dim` has the result
    hidden_act: str = "silu"  # applied to the MLP's gate; one of ACTIVATIONS
    tie_word_embeddings: bool = True
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None  # Llama 3.1
    rms_norm_eps: float = 1e-5
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3: an RMSNorm over each head's queries and keys, before RoPE
    sub_norms: bool = False  # BitNet: an RMSNorm before each output projection
    sliding_window: int | None = None  # Mistral: how many tokens a token sees, itself included
    ternary: Form | None = None  # whether the blocks' linear layers are ternary, and in which form
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    mask_token_id: int | None = None
    embedding_size: int | None = None  # rows of a diffusion model's embedding, if padded beyond vocab_size
    block_size: int | None = None  # block diffusion: a token sees its own block and the earlier ones
    shifted_logits: bool = False  # Dream: a diffusion model whose logits are for the next position
    family: str = field(default="llama", compare=False)  # the preferred `model_type` for saving

    def __post_init__(self) -> None:
        self._check_types()
        heads = self.num_attention_heads
        if (not self.head_size and self.hidden_size % (2 * heads)) or heads % self.num_key_value_heads:
            raise ForgeError(
                f"hidden_size ({self.hidden_size}) must be a multiple of twice num_attention_heads ({heads}), "
                f"and that a multiple of num_key_value_heads ({self.num_key_value_heads})."
            )
        if self.head_dim % 2:
            raise ForgeError(
                f"RoPE rotates pairs of features, so head_dim must be even, not {self.head_dim}."
            )
        if self.mask_token_id is None:
            if self.embedding_size:
                raise ForgeError("Only a diffusion model has an embedding_size. Raise vocab_size instead.")
            if self.block_size or self.shifted_logits:
                raise ForgeError(
                    "block_size and shifted_logits are for diffusion models. Set mask_token_id too."
                )
        elif not isinstance(self.embedding_rows, int) or self.embedding_rows < self.vocab_size:
            raise ForgeError(
                f"embedding_size ({self.embedding_size!r}) must be at least vocab_size ({self.vocab_size})."
            )
        elif not 0 <= self.mask_token_id < self.embedding_rows:
            raise ForgeError(
                f"mask_token_id ({self.mask_token_id}) must be from 0 to {self.embedding_rows - 1}."
            )
        elif self.sliding_window:
            raise ForgeError("A diffusion model attends to every token. Leave sliding_window unset.")

    def _check_types(self) -> None:
        required = [each.name for each in fields(self) if each.default is MISSING]
        optional = [
            name for name in ("head_size", "sliding_window", "block_size") if getattr(self, name) is not None
        ]
        for name in required + optional:
            if not (isinstance(value := getattr(self, name), int) and value > 0):
                raise ForgeError(f"The model's {name} must be a positive whole number, not {value!r}.")
        numbers = {"rope_theta": self.rope_theta, "rms_norm_eps": self.rms_norm_eps}
        if self.rope_scaling is not None:
            if not isinstance(self.rope_scaling, RopeScaling):
                raise ForgeError("The model's rope_scaling must be a forge_lab.models.RopeScaling.")
            numbers |= self.rope_scaling._asdict()
        for name, value in numbers.items():
            if not (isinstance(value, (int, float)) and 0 < value < math.inf):
                raise ForgeError(f"The model's {name} must be a positive number, not {value!r}.")
        if self.rope_scaling and self.rope_scaling.high_freq_factor < self.rope_scaling.low_freq_factor:
            raise ForgeError("The model's high_freq_factor must be at least its low_freq_factor.")
        tokens = (*self.end_ids, self.bos_token_id, self.mask_token_id)
        if not all(isinstance(token, int | None) for token in tokens):
            raise ForgeError(
                "The model's bos_token_id, eos_token_id and mask_token_id must be whole numbers."
            )
        for name in ("tie_word_embeddings", "shifted_logits"):
            if (value := getattr(self, name)) not in (True, False):
                raise ForgeError(f"{name} must be true or false, not {value!r}.")
        if self.ternary not in (None, *get_args(Form)):
            raise ForgeError("ternary must be latent, packed or unset.")
        for name, known in (("hidden_act", ACTIVATIONS), ("family", tuple(families.FAMILIES))):
            if (value := getattr(self, name)) not in known:
                raise ForgeError(f"The model's {name} cannot be {value!r}. {suggestion(str(value), known)}")

    @property
    def bidirectional(self) -> bool:
        """Whether this is a diffusion model. With a `block_size`, it looks ahead only inside a block."""
        return self.mask_token_id is not None

    @property
    def embedding_rows(self) -> int:
        """The rows of the embedding and the head: `vocab_size`, plus any padding."""
        return self.embedding_size or self.vocab_size

    @property
    def head_dim(self) -> int:
        return self.head_size or self.hidden_size // self.num_attention_heads

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        ends = self.eos_token_id
        return [] if ends is None else list(ends) if isinstance(ends, list) else [ends]

    @property
    def model_type(self) -> str:
        """What config.json calls this model: a Hugging Face family, `llada`, or `forge_lab` if none fits."""
        if self.added_options():
            return families.OWN_TYPE
        if not self.bidirectional:
            return families.model_type(asdict(self))
        # Saved as a causal family, it would load in other software and silently attend one way.
        layers = (self.qk_norm, self.sub_norms, self.rope_scaling, self.ternary)
        extras = any((*layers, self.block_size, self.shifted_logits))
        fits = self.hidden_act == "silu" and self.head_dim * self.num_attention_heads == self.hidden_size
        return llada.MODEL_TYPE if fits and not extras else families.OWN_TYPE

    def added_options(self) -> dict[str, Any]:
        """Return the fields that no family has, where they differ from their defaults.

        These are the options that a researcher adds to this class. config.json stores them under one key.
        """
        added = (each for each in fields(self) if each.name not in families.KNOWN_FIELDS)
        return {each.name: value for each in added if (value := getattr(self, each.name)) != each.default}

    def architecture(self) -> dict[str, Any]:
        """Return the fields that two models must share for one to load the other's weights."""
        ignored = ("family", "bos_token_id", "eos_token_id")
        shared = {name: value for name, value in asdict(self).items() if name not in ignored}
        return shared | {"head_size": self.head_dim}

    @classmethod
    def from_pretrained(cls, folder: str | Path) -> ModelConfig:
        """Read a model folder's config.json, or the JSON file that `folder` names.

        As in transformers, the end tokens in a folder's generation_config.json replace the config's.
        """
        folder = Path(folder)
        path = folder if folder.is_file() else folder / CONFIG_FILE
        saved = stored_config(path)
        if (kind := str(saved.get("model_type"))) == PLAIN_TYPE:
            raise custom_modules.missing_builder(folder)
        if kind == llada.MODEL_TYPE:
            values = llada.config_fields(saved, path)
        elif kind in diffusion_families.DIFFUSION_FAMILIES:
            values = diffusion_families.config_fields(saved, path)
        else:
            values = families.config_fields(saved, path)
        if values.get("hidden_act", "silu") not in ACTIVATIONS:
            raise families.unsupported_option(
                path, "hidden_act", values["hidden_act"], ", ".join(ACTIVATIONS)
            )
        options = saved.get(_ADDED_OPTIONS, {})
        if not isinstance(options, dict) or options.keys() - {each.name for each in fields(cls)}:
            raise ForgeError(
                f"{path} sets {options}, which ModelConfig lacks. Load it with the code that trained it."
            )
        config = cls(**values | options)
        if config.head_dim * config.num_attention_heads == config.hidden_size:
            config = replace(config, head_size=None)
        if (ends := declared_end_ids(folder / GENERATION_FILE)) and ends != config.end_ids:
            config = replace(config, eos_token_id=ends if len(ends) > 1 else ends[0])
        return config

    def save_pretrained(
        self, folder: Path, custom: dict[str, str] | None = None, built_from: Any = None
    ) -> None:
        """Write config.json and generation_config.json.

        `custom` describes the modules that are not standard, and `built_from` how their builder was called.
        """
        kind = families.OWN_TYPE if custom else self.model_type
        values = asdict(self)
        content = (
            llada.write_config(values) if kind == llada.MODEL_TYPE else families.write_config(values, kind)
        )
        if options := self.added_options():
            content[_ADDED_OPTIONS] = options
        if built_from:
            content[custom_modules.BUILT_FROM] = built_from
        write_json(
            folder / CONFIG_FILE, content if custom is None else content | {custom_modules.KEY: custom}
        )
        tokens = {"bos_token_id": self.bos_token_id, "eos_token_id": self.eos_token_id}
        write_json(folder / GENERATION_FILE, tokens)


def stored_config(path: Path) -> dict[str, Any]:
    """Return the content of a model's config.json."""
    if not path.exists() and is_plain_checkpoint(path.parent):  # a module that saves itself may write none
        return {"model_type": PLAIN_TYPE}
    return read_json(path, "Give a run directory, a checkpoint, or a Hugging Face model's folder or name.")


def needs_builder(saved: Mapping[str, Any]) -> bool:
    """Return whether a config.json is that of a user's own model, which loads only with the code that built it."""
    return saved.get("model_type") == PLAIN_TYPE or bool(saved.get(custom_modules.KEY))


def training_flops(config: ModelConfig, parameters: int, context: int) -> int:
    """Return a training pass's FLOPs per token, counted as PaLM and nanoGPT do: 6 per weight, plus attention."""
    looked_up = 0 if config.tie_word_embeddings else config.embedding_rows * config.hidden_size
    attention = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * context
    head = 6 * config.embedding_rows * config.hidden_size
    layers = 6 * (parameters - looked_up) - head + attention
    return head + layers * (2 if config.block_size else 1)  # block diffusion also runs the clean row


def training_activations(config: ModelConfig, grad_checkpoint: bool, *, full_logits: bool) -> int:
    """Return a lower bound on the values that an eager training pass stores per token."""
    per_layer = (
        config.hidden_size if grad_checkpoint else 9 * config.hidden_size + 4 * config.intermediate_size
    )
    logits = 3 * config.embedding_rows if full_logits else 0
    return config.num_hidden_layers * per_layer * (2 if config.block_size else 1) + logits


def _shape(width: int, mlp: int, *, layers: int, heads: int, kv_heads: int, context: int) -> dict[str, Any]:
    return {
        "vocab_size": 32_000,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }


_SIZES = {  # widths are multiples of 256, the block of llama.cpp's ternary formats
    "tiny": _shape(256, 512, layers=4, heads=4, kv_heads=4, context=256) | {"vocab_size": 4096},
    "100M": _shape(768, 2048, layers=12, heads=12, kv_heads=12, context=1024),
    "150M": _shape(768, 2048, layers=18, heads=12, kv_heads=12, context=1024),
    "1B": _shape(2048, 5632, layers=22, heads=16, kv_heads=4, context=2048),
    "3B": _shape(3072, 8192, layers=28, heads=24, kv_heads=8, context=2048),
    "10B": _shape(4096, 14336, layers=45, heads=32, kv_heads=8, context=2048),
}
NAMED_SIZES = tuple(_SIZES)


def named_config(name: str, **changes: Any) -> ModelConfig:
    """Return the config of a named size.

    Args:
        name: `tiny`, `100M`, `150M`, `1B`, `3B` or `10B`.
        changes: Fields of `ModelConfig` to override.
    """
    if name not in _SIZES:
        raise ForgeError(f"There is no config {name}. {suggestion(name, _SIZES)}")
    return ModelConfig(**_SIZES[name] | changes)


def depth_config(depth: int, **changes: Any) -> ModelConfig:
    """Return a config whose width grows with its depth, for scaling experiments. Depth 12 is `100M`.

    The MLP is 8/3 of the width, rounded up: a gated MLP of that size has as many weights as a plain one of four
    times the width.

    Args:
        depth: The number of layers, and of heads of 64 features.
        changes: Fields of `ModelConfig` to override.
    """
    width = 64 * depth
    multiple = math.gcd(width, 256)
    mlp = multiple * math.ceil(8 * width / (3 * multiple))
    return ModelConfig(
        **_shape(width, mlp, layers=depth, heads=depth, kv_heads=depth, context=1024) | changes
    )
