"""RoPE's settings in a config.json, as transformers 4 and vLLM spell them.

transformers 5 saves only `rope_parameters`. The others ignore that key and take their defaults, without a warning.
"""

from pathlib import Path
from typing import Any

from forge_lab.models.config import CONFIG_FILE
from forge_lab.storage import read_json, write_json

# The families whose keys have other names.
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_RENAMED = {"gpt_neox": _NEOX, "gpt_neox_japanese": _NEOX}
# The families with a RoPE for each type of layer, and their keys for the base of full and of sliding attention.
_THETA_KEYS = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", "rope_theta"),
}


def add_rope_spellings(folder: Path) -> None:
    """Add the older keys beside each `rope_parameters` in the config.json of `folder`."""
    write_json(folder / CONFIG_FILE, with_rope_spellings(read_json(folder / CONFIG_FILE)))


def with_rope_spellings(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config with the older keys. A nested one, such as `text_config`, gets them too."""
    config = {key: with_rope_spellings(v) if isinstance(v, dict) else v for key, v in config.items()}
    rope, family = config.get("rope_parameters") or {}, config.get("model_type", "")
    if "rope_theta" in rope:
        older = _older_keys(rope, family)
        return (
            config
            | older
            | {new: older[key] for key, new in _RENAMED.get(family, {}).items() if key in older}
        )
    if family in _THETA_KEYS and rope:  # transformers 4 has no other such family
        full, sliding = (rope.get(kind) or {} for kind in ("full_attention", "sliding_attention"))
        full_key, sliding_key = _THETA_KEYS[family]
        thetas = {key: of["rope_theta"] for key, of in ((sliding_key, sliding), (full_key, full)) if of}
        return config | _older_keys(full, family) | thetas
    return config


def _older_keys(rope: dict[str, Any], family: str) -> dict[str, Any]:
    """Split one RoPE's parameters into `rope_theta`, `partial_rotary_factor` and, for the rest, `rope_scaling`."""
    older: dict[str, Any] = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in older}
    if not scaling.keys() - {"rope_type", "type"}:
        return older
    if family in ("phi3", "phi4_multimodal"):  # they refuse any other key
        scaling = {"type": "longrope"} | {key: scaling.get(key) for key in ("short_factor", "long_factor")}
    return older | {"rope_scaling": scaling}
