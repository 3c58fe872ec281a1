"""A researcher's own model: wrapping it, and loading its checkpoint through its builder."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab.checksums import STATE_FILE, stored_code
from forge_lab.errors import ForgeError, differences
from forge_lab.models import custom_code, custom_modules
from forge_lab.models.causal import CausalModel, quietly
from forge_lab.models.config import (
    CONFIG_FILE,
    PLAIN_TYPE,
    ModelConfig,
    OtherArchitectureError,
    stored_config,
)
from forge_lab.models.families import RopeScaling
from forge_lab.models.interface import (
    Builder,
    LanguageModel,
    WrappedModel,
    apply_builder,
    config_of,
)
from forge_lab.models.ternary import ternarize
from forge_lab.models.transformer import Transformer
from forge_lab.models.weights import check_modules, config_for_weights


def as_model(module: Any) -> LanguageModel:
    """Return one of our models as it is, and wrap a transformers model or any other module from ids to logits."""
    if isinstance(inner := getattr(module, "_orig_mod", module), LanguageModel):  # also inside torch.compile
        return inner
    if not isinstance(module, nn.Module):
        raise ForgeError(f"A model must be a torch.nn.Module, and this is a {type(module).__name__}.")
    if hasattr(module, "prepare_inputs_for_generation"):  # transformers, or PEFT around it
        with suppress(NotImplementedError):  # a user's architecture need not name its embedding
            return CausalModel(module)
    return WrappedModel(module)


def load_built(folder: Path, build: Builder | None) -> nn.Module:
    """Return what `build` makes on the CPU, with the weights in `folder`. Refuse another model, or edited code."""
    saved = stored_config(folder / CONFIG_FILE)
    if build is None:
        raise custom_modules.missing_builder(folder, saved.get(custom_modules.KEY))
    seed = saved.get(custom_modules.BUILT_FROM, {}).get("seed", 0)
    module = _built_before_rounding(folder, build, seed) or apply_builder(
        build, lambda: _standard_model(folder), seed
    )
    model = as_model(module)
    edits = custom_code.model_edits(stored_code(folder), module)
    if isinstance(model, CausalModel):
        # A config's scalars only: JSON changes the others, and saving sets token ids.
        options = {
            key: value for key, value in config_of(model).items() if isinstance(value, int | float | str)
        }
        edits += differences(saved, {key: value for key, value in options.items() if "token_id" not in key})
    if edits:
        raise ForgeError(
            f"{folder} was trained with another model than build returns:{edits}\nGive the function that built it, "
            f'or leave build out if none did. If the edit changes no result, set "code" to null in '
            f"{folder / STATE_FILE}."
        )
    model.load_weights(folder)
    return module.eval()


def _built_before_rounding(folder: Path, build: Builder, seed: int) -> Transformer | None:
    """Build a dense model and then make it ternary, as `qat` does. Return None unless the folder holds that."""
    with suppress(ForgeError):
        config = ModelConfig.from_pretrained(folder)
        if config.ternary == "latent" and (standard := _standard_config(folder)):
            dense = replace(standard, ternary=None)
            if isinstance(model := apply_builder(build, lambda: Transformer(dense), seed), Transformer):
                if not model.config.ternary:
                    ternarize(model, sub_norms=config.sub_norms)
                check_modules(model, folder, allow_standard=False)
                return model
    return None


def _standard_config(folder: Path) -> ModelConfig | None:
    """Return the config of the model that the folder's builder was given, or None if that was no `Transformer`."""
    saved = stored_config(folder / CONFIG_FILE)
    fields = saved.get(custom_modules.BUILT_FROM, {}).get("config") or {}
    if scaling := fields.get("rope_scaling"):
        fields["rope_scaling"] = RopeScaling(*scaling)
    # A list names the changes to a transformers model.
    if saved.get("model_type") != PLAIN_TYPE and not isinstance(saved.get(custom_modules.KEY), list):
        with suppress(OtherArchitectureError):
            return replace(config_for_weights(folder), **fields)
    return ModelConfig(**fields) if fields else None


def _standard_model(folder: Path) -> nn.Module:
    """Build the model that the folder's builder was given, with random weights."""
    if standard := _standard_config(folder):
        return Transformer(standard)
    if stored_config(folder / CONFIG_FILE).get("model_type") == PLAIN_TYPE:
        raise ForgeError(
            f"{folder} holds a module that was not made from a standard model. Give a build without arguments."
        )
    with quietly():
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config._attn_implementation = config._experts_implementation = (
            None  # either can name a kernel on the Hub
        )
        vars(config).pop(custom_modules.KEY, None)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
