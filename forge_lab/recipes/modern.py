"""The `modern` recipe: initial weights, rates and a schedule that reach a loss in fewer steps than AdamW.

Muon trains the layers. The head is untied, and it and each block's output projections start at zero. The
embedding starts large, and it and the norms learn fast. The ideas are modded-nanogpt's and nanochat's;
the model stays a Llama.
"""

import math
from pathlib import Path

import torch

from forge_lab.models import ModelConfig, Transformer, llada, weights
from forge_lab.recipes.shape import stored_shape
from forge_lab.settings import PretrainSettings
from forge_lab.training.plan import LARGE_EMBEDDING
from forge_lab.training.resume import recorded_settings

EMBEDDING_GAIN = 50  # takes the usual initial deviation, 0.02, to 1
EMBEDDING_LR = 0.2
NORM_LR_RATIO = 5  # to max_lr. A gain is near 1, where the other weights are near 0.02
SMALL_STEP = 32  # tokens for each unit of width. Up to here, Muon's update adds a sixth or more to a step
_EMBEDDING = "model.embed_tokens.weight"
_ZERO = ("o_proj.weight", "down_proj.weight")


def with_recipe(settings: PretrainSettings, config: ModelConfig) -> PretrainSettings:
    """Choose the recipe, and add its optimizer, rates and schedule as defaults.

    Args:
        settings: If `max_lr` is set, the other rates are scaled with it.
        config: The model's width sets the learning rate.
    """
    # Pretrained weights mostly come from AdamW, and the modern initial weights are tuned for Muon.
    if settings.init or settings.given().get("optimizer") == "adamw":
        settings = settings.with_defaults({"recipe": "classic"})
    classic = settings.recipe == "classic"
    settings = settings.with_defaults({"optimizer": "adamw" if classic else "muon"})
    usual_lr = 0.1 / math.sqrt(config.hidden_size) / (4 if classic or settings.optimizer == "adamw" else 1)
    settings = settings.with_defaults({"max_lr": rounded(usual_lr / 4 if settings.init else usual_lr)})
    if classic:
        return settings.with_defaults({"min_lr": rounded(0.1 * settings.max_lr)})
    values = {"min_lr": rounded(0.03 * settings.max_lr), "schedule": "wsd", "decay_share": 0.65}
    if not (settings.init or settings.tie_embeddings):  # a pretrained or tied embedding keeps its scale
        values |= {
            "tie_embeddings": False,
            "embedding_lr": rounded(EMBEDDING_LR * settings.max_lr / usual_lr),
        }
    if not settings.init:
        tuned = {
            "norm_lr": rounded(NORM_LR_RATIO * settings.max_lr),
            "adam_beta1": 0.6,
            "adam_beta2": 0.99,
            "quick_muon": settings.examples_per_step * (settings.context or 0)
            <= SMALL_STEP * config.hidden_size,
        }
        recorded = recorded_settings(settings)  # so that the command which made a run still opens it
        values |= {name: recorded.get(name, value) for name, value in tuned.items()}
    return settings.with_defaults(values)


def initialise(model: Transformer) -> Transformer:
    """Turn a new model's usual initial weights into the recipe's, and return it.

    A model on the meta device gets them when its `fill_weights` is called.
    """
    if not model.lm_head.weight.is_meta:
        _rescale(model)
        return model

    def fill_weights() -> None:
        del model.fill_weights  # back to the class's, or checkpoints would record a customised model
        model.fill_weights()
        _rescale(model)

    model.fill_weights = fill_weights  # type: ignore[method-assign]
    return model


def embedding_lr_for(folder: Path, max_lr: float) -> float | None:
    """Return the `embedding_lr` for training the model in `folder` further, or None if `max_lr` will do.

    This recipe's embedding is so much larger than the other weights that `max_lr` would hardly move it.
    """
    if stored_shape(folder).tie_word_embeddings:
        return None
    for _, table in weights.stored_tensors(folder, (_EMBEDDING, llada.tensor_name(_EMBEDDING))):
        if table[:4096].float().std() > LARGE_EMBEDDING:
            return rounded(30 * max_lr)
    return None


@torch.no_grad()
def _rescale(model: Transformer) -> None:
    """Zero the output projections. If the head is untied, zero it too and enlarge the embedding."""
    for name, weight in model.named_parameters():
        if name.endswith(_ZERO):
            weight.zero_()
    if not model.config.tie_word_embeddings:
        model.lm_head.weight.zero_()
        model.model.embed_tokens.weight.mul_(EMBEDDING_GAIN)


def rounded(value: float) -> float:
    """Round to three significant digits, so that run.json is easy to read and to retype."""
    return float(f"{value:.3g}")
