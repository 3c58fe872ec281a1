"""Read and write the config.json of each Hugging Face family that our transformer can run.

The families differ from a Llama in a few fields of `ModelConfig`. A model that none of them can describe is
saved under our own `model_type`, which transformers refuses instead of loading it as something else.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from forge_lab.errors import ForgeError

OWN_TYPE = "forge_lab"
Form = Literal["latent", "packed"]  # a ternary model's weights: fp32 for training, or two bits each


class OtherArchitectureError(ForgeError):
    """Our transformer cannot run this architecture, though transformers may."""

    reason = ""  # the message without its remedy


class RopeScaling(NamedTuple):
    """Llama 3.1's context extension: RoPE's low frequencies are divided by `factor`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Family(NamedTuple):
    """How a Hugging Face family differs from a Llama."""

    name: str  # transformers' class is this, then ForCausalLM
    feature: str | None  # the entry of _FEATURES that the family always has, without a key in its config
    defaults: dict[str, Any]  # what transformers assumes for an absent key, where a Llama's differs


_FEATURES = ("qkv_bias", "qk_norm", "sub_norms")
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "eos_token_id": None}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}
_BITNET = {
    "num_key_value_heads": 5,
    "hidden_act": "relu2",
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 128_001,
}
FAMILIES = {
    "llama": Family("Llama", None, {}),
    "mistral": Family("Mistral", None, _MISTRAL),
    "qwen2": Family("Qwen2", "qkv_bias", _QWEN),
    "qwen3": Family("Qwen3", "qk_norm", _QWEN | {"head_dim": 128}),
    "bitnet": Family("BitNet", "sub_norms", _BITNET),
}
_LLAMA_DEFAULTS = {
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-6,
    "eos_token_id": 2,
}
_SAME_NAME = (  # in ModelConfig and in every family's config.json
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "tie_word_embeddings", "hidden_act"),
    *("rope_theta", "rms_norm_eps", "bos_token_id", "eos_token_id"),
)
_OWN_ONLY = (  # stored under these names only when the model_type is OWN_TYPE
    *_FEATURES,
    "family",
    "sliding_window",
    "mask_token_id",
    "embedding_size",
    "block_size",
    "shifted_logits",
)
# The fields of ModelConfig that this file reads and writes. Do not list an added option here: see `added_options`.
KNOWN_FIELDS = (*_SAME_NAME, *_OWN_ONLY, "head_size", "rope_scaling", "ternary")
# What our transformer always does. A config that asks for anything else is refused.
_FIXED = {"attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1, "is_causal": True}
_ACTIVATION_ALIASES = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


def unsupported_option(path: Path, key: str, value: object, instead: str = "") -> OtherArchitectureError:
    """Return the error for a config.json that asks for something our transformer does not have."""
    reason = f"{path} sets {key} to {value!r}, which forge_lab's transformer lacks"
    reason += f" (it has {instead})" if instead else ""
    error = OtherArchitectureError(
        f"{reason}. Choose another model, or use `tune` and `generate`, which run this one through transformers."
    )
    error.reason = reason
    return error


def config_fields(saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the fields of a `ModelConfig`, from the content of the config.json at `path`."""
    kind = saved.get("model_type", "llama")
    if kind not in (*FAMILIES, OWN_TYPE):
        raise unsupported_option(path, "model_type", kind, ", ".join([*FAMILIES, "llada", "Dream", "sdar"]))
    if "StableDiffcoder" in str(saved.get("architectures")):
        raise ForgeError(
            f"{path} calls itself a Llama, but is Stable-DiffCoder, a block-diffusion model that forge_lab does not "
            "know. Run token by token, it would give wrong results. Choose another model."
        )
    family = FAMILIES.get(kind, FAMILIES["llama"])
    rope = saved.get("rope_scaling") or saved.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ForgeError(f"In {path}, rope_scaling and rope_parameters must be JSON objects, not {rope!r}.")
    values = {**_LLAMA_DEFAULTS, **family.defaults, **saved, **rope}
    for key, supported in _FIXED.items():
        if values.get(key) not in (None, supported):
            raise unsupported_option(path, key, values[key])

    fields = {key: values.get(key) for key in _SAME_NAME}
    for key in ("tie_word_embeddings", "rope_theta", "rms_norm_eps"):
        if fields[key] is None:
            fields[key] = (_LLAMA_DEFAULTS | family.defaults)[key]
    fields["num_key_value_heads"] = fields["num_key_value_heads"] or fields["num_attention_heads"]
    fields["hidden_act"] = _ACTIVATION_ALIASES.get(str(fields["hidden_act"]), fields["hidden_act"])
    fields["head_size"] = values.get("head_dim")
    fields["rope_scaling"] = _read_scaling(rope, values, path)
    fields["ternary"] = _read_ternary_form(values.get("quantization_config"), kind, path)
    if kind == OWN_TYPE:
        return fields | {key: saved[key] for key in _OWN_ONLY if key in saved}
    fields |= {feature: feature == family.feature for feature in _FEATURES}
    if fields["ternary"] and saved.get("sub_norms"):  # a transformers model that went through `ternarize`
        fields["sub_norms"] = True
    return fields | {"family": kind, "sliding_window": _read_window(values, kind, path)}


def write_config(fields: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Return the content of a config.json whose `model_type` is `kind`, from the fields of a `ModelConfig`."""
    content = {"model_type": kind, **{key: fields[key] for key in _SAME_NAME}}
    content["head_dim"] = fields["head_size"] or fields["hidden_size"] // fields["num_attention_heads"]
    if scaling := fields["rope_scaling"]:
        content["rope_scaling"] = {"rope_type": "llama3", **scaling._asdict()}
    if form := fields["ternary"]:
        content["quantization_config"] = quantization_config(form)
    if kind == OWN_TYPE:
        return content | {key: fields[key] for key in _OWN_ONLY}
    if kind == "mistral":  # null too: an absent key means 4096
        content["sliding_window"] = fields["sliding_window"]
    return {"architectures": [f"{FAMILIES[kind].name}ForCausalLM"], **content}


def model_type(fields: Mapping[str, Any]) -> str:
    """Return a family that can describe this causal model, preferring its own, or `OWN_TYPE` if none can."""
    width, heads = fields["hidden_size"], fields["num_attention_heads"]
    for kind in (fields["family"], *FAMILIES):
        if (
            all(fields[feature] == (feature == FAMILIES[kind].feature) for feature in _FEATURES)
            and (kind == "mistral" or not fields["sliding_window"])
            and (kind != "llama" or width % heads == 0)  # transformers' LlamaConfig insists
            and (kind != "bitnet" or fields["head_size"] in (None, width / heads))  # attn_sub_norm's size
        ):
            return str(kind)
    return OWN_TYPE


def quantization_config(form: Form) -> dict[str, Any]:
    """Return the `quantization_config` that marks a model as ternary for transformers."""
    # `bitlinear` divides by weight_scale. `autobitlinear` would silently multiply by it, and fails in bf16.
    return {
        "quant_method": "bitnet",
        "linear_class": "bitlinear" if form == "packed" else "autobitlinear",
        "quantization_mode": "offline" if form == "packed" else "online",
        "modules_to_not_convert": ["lm_head"],
    }


def has_inverse_scales(saved: Mapping[str, Any]) -> bool:
    """Return whether each packed layer's `weight_scale` multiplies, as in BitNet b1.58 2B. Ours divides."""
    return bool((saved.get("quantization_config") or {}).get("linear_class") == "autobitlinear")


def _read_scaling(rope: Mapping[str, Any], values: Mapping[str, Any], path: Path) -> RopeScaling | None:
    if any(isinstance(value, dict) for value in rope.values()):  # a RoPE for each type of layer
        raise unsupported_option(path, "rope_parameters", rope)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise unsupported_option(path, "rope_type", kind, "default and llama3 for rope_scaling")
    found = {"original_max_position_embeddings": values["max_position_embeddings"], **values}
    if missing := [key for key in RopeScaling._fields if key not in found]:
        raise ForgeError(
            f"{path} sets rope_type to 'llama3' without {missing[0]}. Restore it from its source."
        )
    return RopeScaling(*(found[key] for key in RopeScaling._fields))


def _read_window(values: Mapping[str, Any], kind: str, path: Path) -> int | None:
    """Return Mistral's sliding window. Refuse one for some layers only, as Qwen's is when it is turned on."""
    window = values.get("sliding_window") if kind == "mistral" else None
    expected = "sliding_attention" if window else "full_attention"
    if (types := values.get("layer_types")) is not None:
        if not isinstance(types, list) or any(layer != expected for layer in types):
            raise unsupported_option(path, "layer_types", types)
    elif kind.startswith("qwen") and values.get("use_sliding_window") and values.get("sliding_window", 4096):
        first, layers = values.get("max_window_layers", 28), values.get("num_hidden_layers")
        if not (isinstance(first, int) and isinstance(layers, int) and first >= layers):
            raise unsupported_option(path, "use_sliding_window", True)
    return window


def _read_ternary_form(found: object, kind: str, path: Path) -> Form | None:
    if found is None:
        return None
    if not isinstance(found, dict) or found.get("quant_method") != "bitnet":
        raise unsupported_option(path, "quantization_config", found)
    if found.get("use_rms_norm"):
        raise unsupported_option(path, "quantization_config.use_rms_norm", True)
    if (dense := found.get("modules_to_not_convert")) and dense != ["lm_head"]:
        raise unsupported_option(path, "quantization_config.modules_to_not_convert", dense)
    layer, mode = found.get("linear_class", "bitlinear"), found.get("quantization_mode", "offline")
    if (layer, mode) == ("autobitlinear", "online"):
        return "latent"
    # Offline, `autobitlinear` scales a bias as well.
    if layer == "bitlinear" or ((layer, mode) == ("autobitlinear", "offline") and kind != "qwen2"):
        return "packed"
    raise unsupported_option(path, "quantization_config.linear_class", layer)
