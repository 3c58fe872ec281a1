"""How a config.json says that its model is ternary: in the words of transformers' BitNet."""

from typing import Any, Literal

Form = Literal["latent", "packed"]
_MODES: dict[Form, str] = {"latent": "online", "packed": "offline"}


def quantization_config(form: Form) -> dict[str, Any]:
    # `bitlinear` divides by weight_scale. `autobitlinear` would silently multiply by it, and fails in bf16.
    return {
        "quant_method": "bitnet",
        "linear_class": "bitlinear" if form == "packed" else "autobitlinear",
        "quantization_mode": _MODES[form],
        "modules_to_not_convert": ["lm_head"],
    }


def to_bitnet(llama: dict[str, Any]) -> dict[str, Any]:
    """A Llama's config with our keys `ternary` and `sub_norms`, as transformers must be told it."""
    saved = dict(llama)
    if form := saved.pop("ternary"):
        saved["quantization_config"] = quantization_config(form)
    if saved.pop("sub_norms"):  # its BitNet is its Llama with these norms
        saved |= {"architectures": ["BitNetForCausalLM"], "model_type": "bitnet"}
    return saved


def from_bitnet(saved: dict[str, Any]) -> dict[str, Any]:
    """The reverse. Any other quantisation stays as it is, for the caller to refuse."""
    found = saved.get("quantization_config")
    if not isinstance(found, dict) or found.get("use_rms_norm"):
        return saved
    found = found | {"modules_to_not_convert": found.get("modules_to_not_convert") or ["lm_head"]}
    for form in _MODES:
        if all(found.get(key) == value for key, value in quantization_config(form).items()):
            ours = saved | {"quantization_config": None, "ternary": form}
            if saved.get("model_type") == "bitnet":
                defaults = {"hidden_act": "relu2", "rope_theta": 500_000.0, "rms_norm_eps": 1e-5}
                return defaults | ours | {"model_type": "llama", "sub_norms": True}
            return ours
    return saved
