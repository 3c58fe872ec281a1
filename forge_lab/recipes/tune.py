"""Instruction tuning of a LoRA adapter or of every weight: builds the data, model and objective from settings."""

import math
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab import hardware
from forge_lab.data.conversations.end_tokens import with_taught_end_ids
from forge_lab.data.examples import TrainingData
from forge_lab.data.loaders.tuning import check_embedding
from forge_lab.data.text.corpus import Corpus
from forge_lab.errors import ForgeError
from forge_lab.hardware import processes
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.adapter import Adapter
from forge_lab.models.causal import ROTARY_CONTEXT, CausalModel, load_network, longest_context, read_config
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.paths import user_path
from forge_lab.recipes.generate import Answerer, answerer
from forge_lab.recipes.loading import (
    absolute_source,
    add_taught_end_ids,
    model_folder,
    own_config,
)
from forge_lab.recipes.modern import embedding_lr_for
from forge_lab.recipes.origins import keep_base_in
from forge_lab.recipes.tune_base import MODELS, base_for, default_model, untrained_tokens
from forge_lab.recipes.tune_data import load_data
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import NotebookSettings, TuneSettings
from forge_lab.training import CrossEntropy, FitResult, fit, memory
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import target_positions
from forge_lab.training.parallel import build_device
from forge_lab.training.plan import make_plan
from forge_lab.training.resume import fill_settings, run_of

__all__ = ["AnswerLoss", "Answerer", "answerer", "build_model", "load_data", "resolve", "schedule", "tune"]

RUN_NAME, FULL_RUN_NAME = "lora", "tuned"
CONTEXT = 1024
LARGEST_STEP = 16  # examples
STEPS_AN_EPOCH = 16  # steps shrink to give a small data set this many
FEWEST_STEPS = 40  # a still smaller one gets more epochs
ADAPTER_SETTINGS = ("use_4bit", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets")
FULL_SAVE_EVERY = 500  # a checkpoint takes 12 bytes for each weight
WIDE = 2048  # about a billion weights
# The gpu preset's model has 15 GB of weights in bf16, and about as much of activations for 2,048 tokens.
WEIGHTS_GB, BF16_NEEDS_GB, ACTIVATIONS_NEED_GB = 15, 23, 39

# A preset chooses only how much is computed.
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {"grad_accum": 2, "val_every": 4, "val_examples": 4, "compile": False},
    "cpu": {"grad_accum": 1, "val_every": 25, "val_examples": 8},
    "gpu": {},
}
PRESET_STEPS = {"smoke": 8, "cpu": 100}  # a CPU has no time for an epoch


def tune(settings: TuneSettings) -> FitResult:
    """Tune a model as `settings` say, or resume doing so. Notebook 06 takes the same steps one at a time."""
    settings = resolve(settings)
    data = load_data(settings)
    settings = schedule(settings, data)
    return fit(AnswerLoss(build_model(settings, data)), data, settings)


def resolve(settings: TuneSettings, workspace: Workspace | None = None) -> TuneSettings:
    """Return `settings` with every default filled in.

    Args:
        settings: What the user set. The rest comes from the run being resumed, then from the preset.
        workspace: A notebook's work folder, which supplies the preset and the default `run_dir`.
    """
    defaults: dict[str, Any] = {}
    if workspace:
        if settings.run_dir is None:
            kind = FULL_RUN_NAME if settings.full else RUN_NAME
            # `forge-lab run all` gives notebook 04 the same run_name.
            name = f"{settings.run_name}_{kind}" if settings.run_name else kind
            settings = settings.replace(run_dir=workspace.run_dir(name))
        defaults |= PRESETS[workspace.preset]
        steps = PRESET_STEPS.get(workspace.preset)
        if steps and not (settings.given().keys() & {"epochs", "max_steps"} or settings.extra_steps):
            defaults["max_steps"] = steps
    if "max_lr" in settings.given():
        defaults["min_lr"] = settings.max_lr / 10
    if "epochs" in settings.given():
        settings = settings.with_defaults({"max_steps": None})  # rather than the resumed run's
    settings = fill_settings(settings, defaults)
    record = run_of(settings).record()
    recorded = record["settings"] if record else {}
    _check_settings(settings, recorded)
    fitted: dict[str, Any] = {}
    if settings.model is None:
        device = hardware.pick_device(settings.device)
        workspace = workspace or Workspace(NotebookSettings().work_dir, hardware.pick_preset(device))
        settings = settings.replace(model=default_model(workspace, settings))
        if settings.model == MODELS["gpu"] and not settings.full:
            fitted = _defaults_for_gpu(settings, device)
    settings = settings.replace(model=absolute_source(str(settings.model), recorded.get("model")))
    if settings.dataset and (path := user_path(settings.dataset)).exists():
        settings = settings.replace(dataset=path.resolve())

    base = base_for(settings)
    if config := _own_config(settings, base):
        longest, width = max(config.max_position_embeddings, ROTARY_CONTEXT), config.hidden_size
    else:
        theirs = read_config(base, settings.trust_remote_code)
        longest, width = longest_context(theirs), getattr(theirs.get_text_config(), "hidden_size", 4096)
    if (settings.context or 0) > longest:
        raise ForgeError(f"{settings.model} takes {longest:,} tokens. Set context to that, or less.")
    settings = settings.with_defaults({"max_lr": _default_rate(width, full=settings.full)})
    settings = settings.with_defaults({"min_lr": settings.max_lr / 10})
    if settings.full:
        rarely = {"val_every": FULL_SAVE_EVERY} if width >= WIDE else {}  # each new lowest loss is saved too
        settings = settings.with_defaults({"save_every": FULL_SAVE_EVERY, **rarely})
    if "grad_accum" not in settings.given():
        fitted |= _default_step(settings, fitted.get("batch_size", settings.batch_size))
    settings = settings.with_defaults(fitted)
    if record and run_of(settings).checkpoints():
        settings = settings.with_defaults({"embedding_lr": recorded.get("embedding_lr")})
    elif config:
        rate_of_embedding = embedding_lr_for(model_folder(str(settings.model)), settings.max_lr)
        settings = settings.with_defaults({"embedding_lr": rate_of_embedding})
    return settings.replace(context=settings.context or min(longest, CONTEXT))


def schedule(settings: TuneSettings, data: TrainingData) -> TuneSettings:
    """Return `settings` with `max_steps` from `epochs` and `data`. `fit` plans the learning rate from that."""
    if settings.max_steps or settings.extra_steps:
        return settings
    steps = len(data.train) // settings.examples_per_step
    settings = settings.with_defaults({"epochs": max(settings.epochs, math.ceil(FEWEST_STEPS / steps))})
    return settings.replace(max_steps=settings.epochs * steps)


def build_model(settings: TuneSettings, data: TrainingData) -> CausalModel | Transformer:
    """Load the base with a new adapter, or with `full` the base itself. `fit` loads a resumed run's weights.

    Args:
        settings: The result of `resolve`.
        data: The result of `load_data`. Its ids are checked against the embedding.
    """
    plan = make_plan(schedule(settings, data), data)  # refuses a run_dir before gigabytes are read
    base = base_for(settings)
    model: CausalModel | Transformer
    if config := _own_config(settings, base):
        model = _own_model(base, config, settings, data)
    elif settings.full:
        model = _transformers_model(base, settings)
    else:
        model = _lora_model(base, settings, data, plan.checkpoint)
    size = model.vocab_size if isinstance(model, CausalModel) else model.config.vocab_size
    check_embedding(data, size, settings.model)
    if isinstance(model, CausalModel):
        add_taught_end_ids(model, data.tokenizer)
        model.set_balance_weight(settings.balance_weight)
    elif data.tokenizer:
        model.update_config(eos_token_id=with_taught_end_ids(model.config.end_ids, data.tokenizer))
    return model


class AnswerLoss(CrossEntropy):
    """`CrossEntropy` that computes logits only where there is a target, and so none for the prompt.

    For a transformers model, a hook on the head selects those positions inside the model's own forward pass.
    Whatever that pass then does to the logits, such as scaling or capping them, still happens.
    """

    def __init__(self, model: CausalModel | Transformer) -> None:
        super().__init__(model)
        self._selector = _PositionSelector()
        if isinstance(model, CausalModel):
            model.head.register_forward_pre_hook(self._selector)

    def cross_entropy(self, input_ids: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the summed loss. All three tensors are [batch, length]."""
        if not isinstance(self.model, CausalModel):
            return super().cross_entropy(input_ids, targets, weights)
        self._selector.positions = positions = target_positions(targets)
        try:
            logits = self.model(input_ids).flatten(0, 1)
        finally:
            self._selector.positions = None
        if len(logits) != len(positions):  # the model uses its head's weight without calling the head
            logits = logits[positions]
        losses = F.cross_entropy(logits.float(), targets.flatten()[positions], reduction="none")
        return losses.sum() if weights is None else (losses * weights.flatten()[positions]).sum()


class _PositionSelector:
    """A hook that cuts the head's input from [batch, length, width] to [1, positions, width]."""

    positions: Tensor | None = None

    def __call__(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self.positions is None:
            return None
        return arguments[0].flatten(0, 1).index_select(0, self.positions)[None], *arguments[1:]


def _check_settings(settings: TuneSettings, recorded: dict[str, Any]) -> None:
    if settings.use_4bit and settings.parallel == "fsdp":
        raise ForgeError("fsdp cannot divide 4-bit weights. Set parallel to ddp, or leave use_4bit off.")
    for name in ADAPTER_SETTINGS:
        default = TuneSettings.model_fields[name].default  # a full run records those of its release
        if settings.full and getattr(settings, name) not in (default, recorded.get(name, default)):
            raise ForgeError(f"{name} is for adapters, and full trains every weight. Leave one of them out.")


def _default_rate(width: int, *, full: bool) -> float:
    """Return the usual rate at 7B, scaled to the model's width: Adam's best rate falls as the width grows."""
    rate = 2e-5 * (4096 / width) if full else 2e-4 * (4096 / width) ** 0.75
    return float(f"{rate:.1e}")


def _default_step(settings: TuneSettings, batch_size: int) -> dict[str, int]:
    """Return `batch_size` and `grad_accum` for steps of 2, 4, 8 or 16 examples, by the size of the data set."""
    count = enough = LARGEST_STEP * STEPS_AN_EPOCH
    if settings.dataset:
        count = sum(1 for _ in islice(Corpus([settings.dataset]), enough))
    examples = 2 ** int(math.log2(max(count / STEPS_AN_EPOCH, 2)))
    return {"batch_size": min(batch_size, examples), "grad_accum": max(examples // batch_size, 1)}


def _own_config(settings: TuneSettings, base: ModelFiles) -> ModelConfig | None:
    """Return the config of a base that is tuned in full as our `Transformer`, and otherwise None."""
    config = own_config(base) if settings.full else None
    if config and config.ternary:
        raise ForgeError(f"{settings.model} is ternary. Give a dense model, or go on with `forge-lab qat`.")
    if config and config.bidirectional:
        raise ForgeError(f"{settings.model} is a diffusion model. Give one that predicts the next token.")
    return config


def _own_model(
    base: ModelFiles, config: ModelConfig, settings: TuneSettings, data: TrainingData
) -> Transformer:
    """Load the base as our `Transformer`, for full tuning."""
    with torch.device("meta"):
        outline = CrossEntropy(Transformer(config))
    memory.check_fits(outline, settings, 2, hardware.pick_device(settings.device))  # before any download
    base.fetch_weights()
    model = Transformer.from_pretrained(base.folder, device=build_device(settings))
    # A small model's context grows to the longest example, whose positions tuning teaches it.
    examples = (part[index] for part in (data.train, data.val) for index in range(len(part)))
    longest = max(len(example.input_ids) + 1 for example in examples)
    model.update_config(max_position_embeddings=max(config.max_position_embeddings, longest))
    return model


def _transformers_model(base: ModelFiles, settings: TuneSettings) -> CausalModel:
    """Load the base through transformers, in fp32, for full tuning."""
    if getattr(read_config(base, settings.trust_remote_code), "quantization_config", None):
        raise ForgeError(
            f"{settings.model} is stored quantised. Give the unquantised model, or leave full off."
        )
    network = load_network(
        base, torch.device("cpu"), torch.float32, trust_remote_code=settings.trust_remote_code
    )
    return CausalModel(network.requires_grad_(True))


def _lora_model(
    base: ModelFiles, settings: TuneSettings, data: TrainingData, checkpoint: Path | None
) -> LoraModel:
    """Load the base with an adapter on the same weights as `checkpoint`'s, or else with a new one."""
    if checkpoint:
        Adapter.open(checkpoint).checked(base)
    accelerator = Accelerator.choose(settings.replace(compile=False))
    device, dtype = accelerator.device, accelerator.dtype
    if settings.parallel == "fsdp" and processes.world_size() > 1:
        device = torch.device("cpu")  # `fit` moves it a layer at a time
        if torch.__version__ < "2.9":  # its FSDP2 may want frozen and trained weights in one precision
            dtype = torch.float32
    base = keep_base_in(run_of(settings), base)
    network = load_network(
        base, device, dtype, use_4bit=settings.use_4bit, trust_remote_code=settings.trust_remote_code
    )
    tokens = [] if checkpoint else untrained_tokens(CausalModel(network), data)
    return LoraModel(base, settings, device, dtype, network, tokens=tokens, like=checkpoint)


def _defaults_for_gpu(settings: TuneSettings, device: torch.device) -> dict[str, Any]:
    """Return defaults that suit the gpu preset's model to the GPU's memory."""
    if device.type != "cuda":
        return {}
    memory_gb = torch.cuda.get_device_properties(device).total_memory / 2**30
    fitted: dict[str, Any] = {
        "use_4bit": memory_gb < BF16_NEEDS_GB,
        "grad_checkpoint": memory_gb < ACTIVATIONS_NEED_GB,
    }
    if not settings.given().keys() & {"batch_size", "grad_accum"}:
        rows = (0.75 * memory_gb - WEIGHTS_GB) / WEIGHTS_GB * 2048 / (settings.context or CONTEXT)
        fitted["batch_size"] = 8 if rows >= 8 else 4 if rows >= 4 else 2  # with 16, much would be padding
    return fitted
