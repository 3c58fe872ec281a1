"""The shape of the model that a job trains: from its settings, or from the model that it starts from."""

import difflib
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from forge_lab import hardware
from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError, differences
from forge_lab.models import ModelConfig, depth_config, named_config
from forge_lab.models.config import CONFIG_FILE
from forge_lab.models.files import ModelFiles
from forge_lab.paths import user_path
from forge_lab.settings.training import NAMED_SIZES, ShapeSettings
from forge_lab.storage import read_json

T = TypeVar("T", bound=ShapeSettings)
# The ModelConfig field that a shape setting changes, where it has another name than the setting.
_FIELDS = {
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_size",
    "mlp_size": "intermediate_size",
    "activation": "hidden_act",
    "tie_embeddings": "tie_word_embeddings",
}
_SIZES = ("vocab_size", "hidden_size", "max_position_embeddings")
# The keys of a config.json that give the shape and may be left out, so that a misspelling would go unnoticed.
_OPTIONAL_KEYS = {
    *("model_type", "num_key_value_heads", "head_dim", "hidden_act", "tie_word_embeddings", "rms_norm_eps"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
    *("sliding_window", "use_sliding_window", "qkv_bias", "qk_norm", "sub_norms"),
}


def resolve_shape(settings: T, device: str) -> T:
    """Return the settings as a run records them: with a `config` or a `depth`, and any file's path absolute."""
    if settings.depth or settings.config in NAMED_SIZES:
        return settings
    if settings.config:
        path = user_path(settings.config)  # the file itself may be a link, as in the Hub's cache
        return settings.replace(config=path.parent.resolve() / path.name)
    return settings.replace(config="100M" if hardware.pick_device(device).type == "cuda" else "tiny")


def model_config(settings: ShapeSettings, **changes: Any) -> ModelConfig:
    """Return the shape that `config` or `depth` gives, with the other shape settings and then `changes` applied.

    Only what is set changes, except that a base without grouped queries gets `num_heads` key-value heads.
    """
    if settings.depth:
        base = depth_config(settings.depth)
    elif settings.config in NAMED_SIZES:
        base = named_config(str(settings.config))
    else:
        # The file gives only a shape. Its token ids and its quantisation belong to another model's weights.
        base = replace(
            ModelConfig.from_pretrained(Path(str(settings.config))),
            bos_token_id=None,
            eos_token_id=None,
            mask_token_id=None,
            embedding_size=None,
            block_size=None,
            shifted_logits=False,
            ternary=None,
        )
        _check_spelling(Path(str(settings.config)))
    names = (name for name in settings.shape_given() if name not in ("config", "depth"))
    chosen = {_FIELDS.get(name, name): getattr(settings, name) for name in names}
    if settings.num_heads and base.num_key_value_heads == base.num_attention_heads:
        chosen.setdefault("num_key_value_heads", settings.num_heads)
    return replace(base, **chosen | changes)


def new_config(settings: Any, data: TrainingData, **changes: Any) -> ModelConfig:
    """Return the shape of a new model with the data's vocabulary and the settings' `context`."""
    end_id = data.tokenizer.eos_id if data.tokenizer else None
    fitted = {
        "vocab_size": data.vocab_size,
        "max_position_embeddings": settings.context,
        "eos_token_id": end_id,
    }
    return model_config(settings, **fitted, **changes)


def stored_shape(folder: Path) -> ModelConfig:
    """Return the shape of the model in `folder`.

    A user's model of another architecture gets a stand-in, with the sizes from which rates and data follow.
    """
    try:
        return ModelConfig.from_pretrained(folder)
    except ForgeError:
        if not (files := ModelFiles.open(folder)).needs_builder:
            raise
    stored = files.stored_config()
    sizes = {name: stored[name] for name in _SIZES if stored.get(name)}
    return named_config("tiny", head_size=64, **{"max_position_embeddings": sys.maxsize} | sizes)


def check_no_shape_with_init(settings: Any, allowed: tuple[str, ...] = ()) -> None:
    """Refuse shape settings, other than those `allowed`, for a job that starts from a model."""
    if settings.init and (names := [name for name in settings.shape_given() if name not in allowed]):
        raise ForgeError(f"init brings its own shape. Leave out {', '.join(names)}, or init.")


def check_config_file(settings: ShapeSettings, trained: ModelConfig) -> None:
    """Refuse to resume if the config.json that the run began with now gives another shape than `trained`.

    The file may be deleted. Fields that the data or other settings decide are not compared.
    """
    if settings.config in (None, *NAMED_SIZES) or not Path(str(settings.config)).is_file():
        return
    ignored = {
        "vocab_size",
        "max_position_embeddings",
        "mask_token_id",
        "block_size",
        "shifted_logits",
        "ternary",
    }
    ignored |= {name for name in ("rope_theta", "sub_norms") if getattr(settings, name, None)}
    now = {
        name: value for name, value in model_config(settings).architecture().items() if name not in ignored
    }
    if changes := differences(trained.architecture(), now):
        raise ForgeError(
            f"{settings.config} has changed since this run began:{changes}\nUndo that, or start a new run."
        )


def _check_spelling(path: Path) -> None:
    """Raise if a config.json has a key that is nearly one of `_OPTIONAL_KEYS`, and lacks that key itself.

    Other unknown keys are allowed: published files have many that do not affect the shape.
    """
    keys = read_json(path if path.is_file() else path / CONFIG_FILE).keys()
    for key in sorted(keys - _OPTIONAL_KEYS):
        if meant := difflib.get_close_matches(key.lower(), _OPTIONAL_KEYS - keys, n=1, cutoff=0.77):
            raise ForgeError(
                f"{path} has the key {key}, which would be ignored. Did you mean {meant[0]}? "
                "Correct or delete it."
            )
