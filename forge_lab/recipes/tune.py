"""Tuning a LoRA adapter or of every weight: builds the data, model and objective from settings."""

import logging
import math
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from forge_lab import hardware, presets
from forge_lab.data.conversations.chat import exchange, with_taught_end_ids
from forge_lab.data.examples import TrainingData
from forge_lab.data.feedback import preference_data, question_data
from forge_lab.data.instructions import check_embedding, settle_layout
from forge_lab.data.old_rules import Rules, as_recorded
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.records import Conversation, Document
from forge_lab.data.tokenizer import tokenizer_in
from forge_lab.errors import ForgeError, differences
from forge_lab.feedback.rewards import load_reward
from forge_lab.hardware import processes
from forge_lab.kernels.transformers_calls import without_hub_kernels
from forge_lab.migration import pairs
from forge_lab.models import ModelConfig, Transformer, as_model
from forge_lab.models.adapter import Adapter
from forge_lab.models.causal import ROTARY_CONTEXT, CausalModel, load_network, longest_context, read_config
from forge_lab.models.files import ADAPTER_CONFIG, ModelFiles
from forge_lab.models.interface import Builder
from forge_lab.models.lora import LoraModel, find_targets
from forge_lab.paths import user_path
from forge_lab.recipes import distillation, origins
from forge_lab.recipes.generate import Answerer, answerer
from forge_lab.recipes.loading import absolute_source, add_taught_end_ids, own_config
from forge_lab.recipes.shape import stored_shape
from forge_lab.recipes.tune_base import adapter_to_continue, base_for, default_model, untrained_tokens
from forge_lab.recipes.tune_methods import PROMPTS_A_STEP, RATE_SHARES, AnswerLoss, objective_for, with_method
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import run_of
from forge_lab.settings import NotebookSettings, TuneSettings
from forge_lab.storage import read_json
from forge_lab.training import CrossEntropy, FitResult, memory
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.plan import make_plan
from forge_lab.training.resume import recorded_fingerprint, resumed_checkpoint, settle

__all__ = [
    "AnswerLoss",
    "Answerer",
    "answerer",
    "build_model",
    "load_data",
    "objective_for",
    "resolve",
    "schedule",
    "tune",
]

logger = logging.getLogger(__name__)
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


def tune(settings: TuneSettings, build: Builder | None = None) -> FitResult:
    """Tune a model as `settings` say, or resume doing so. Notebook 06 takes the same steps one at a time."""
    settings = resolve(settings)
    if settings.reward:  # a fault in its file then shows before the model is loaded
        settings = settings.replace(reward=load_reward(settings.reward))
    data = load_data(settings)
    settings = schedule(settings, data)
    objective = objective_for(build_model(settings, data, build), settings)
    return distillation.train(objective, data, settings, build)


def resolve(settings: TuneSettings, workspace: Workspace | None = None) -> TuneSettings:
    """Return `settings` with every default filled in.

    Args:
        settings: What the user set. The rest comes from the run being resumed, then from the preset.
        workspace: A notebook's work folder, which supplies the preset, the default `run_dir` and the default base.
    """
    if workspace:
        kind = FULL_RUN_NAME if settings.full else RUN_NAME
        # `forge-lab run all` gives notebook 04 the same run_name.
        settings = workspace.with_run_dir(
            settings, f"{settings.run_name}_{kind}" if settings.run_name else kind
        )
    if "epochs" in settings.given():  # they replace the length of the resumed run, or of the preset
        settings = settings.with_defaults({"max_steps": None})
    preset = presets.TUNE[workspace.preset] if workspace else {}
    return settle(settings, preset, partial(_with_base_defaults, workspace=workspace))


def load_data(settings: TuneSettings) -> TrainingData:
    """Tokenise `dataset`, or the kit's training pairs, with the base's tokenizer. `settings` are resolved."""
    folder = resumed_checkpoint(settings) or adapter_to_continue(settings) or base_for(settings).folder
    if (tokenizer := tokenizer_in(folder, settings.trust_remote_code)) is None:
        raise ForgeError(f"{settings.model} has no tokenizer. Save one in its folder.")
    settle_layout(tokenizer, settings)
    if settings.method in ("dpo", "grpo"):
        return (preference_data if settings.method == "dpo" else question_data)(tokenizer, settings)

    def tokenised(rules: Rules) -> TrainingData:
        train, val = _conversations(settings.dataset, rules) if settings.dataset else _migration_pairs(rules)
        return rules.tuning_data(train, tokenizer, settings, val)

    return as_recorded(recorded_fingerprint(settings), tokenised)


def schedule(settings: TuneSettings, data: TrainingData) -> TuneSettings:
    """Return `settings` with `max_steps` from `epochs` and `data`. `fit` plans the learning rate from that."""
    if settings.max_steps or settings.extra_steps:
        return settings
    steps = len(data.train) // settings.examples_per_step
    usual = 1 if settings.method in ("dpo", "grpo") else settings.epochs
    settings = settings.with_defaults({"epochs": max(usual, math.ceil(FEWEST_STEPS / steps))})
    return settings.replace(max_steps=settings.epochs * steps)


def build_model(settings: TuneSettings, data: TrainingData, build: Builder | None = None) -> Any:
    """Load the base with a new adapter, or with `full` the base itself. `fit` loads a resumed run's weights.

    Args:
        settings: The result of `resolve`.
        data: The result of `load_data`. Its ids are checked against the embedding.
        build: Builds a model of your own, which is tuned in `full`.
    """
    plan = make_plan(schedule(settings, data), data)  # refuses a run_dir before gigabytes are read
    distillation.check_teacher(settings, data)
    base = base_for(settings)
    if config := _config_for_full_tuning(settings, base):
        model = _full_model(base, config, settings, data, build)
    elif build:
        raise ForgeError(
            "build needs full, and a base that is your own model or a Llama. Set full, or leave it out."
        )
    elif settings.full:
        model = _transformers_model(base, settings)
    else:
        model = _lora_model(base, settings, data, plan.checkpoint)
    check_embedding(data, as_model(model).vocab_size, settings.model)
    if isinstance(model, CausalModel):
        add_taught_end_ids(model, data.tokenizer)
        model.set_balance_weight(settings.balance_weight)
    elif isinstance(model, Transformer) and data.tokenizer:
        model.update_config(eos_token_id=with_taught_end_ids(model.end_ids, data.tokenizer))
    return model


def check_model(settings: TuneSettings, data: TrainingData) -> None:
    """Raise `ForgeError` if the base of resolved `settings` lacks the layers to adapt. Loads no weights."""
    distillation.check_teacher(settings, data)
    if settings.full:
        return
    from transformers import AutoModelForCausalLM

    config = read_config(base_for(settings), settings.trust_remote_code)
    with torch.device("meta"), without_hub_kernels():
        network = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    find_targets(network, settings.lora_targets)
    check_embedding(data, network.get_input_embeddings().num_embeddings, settings.model)


# Settings


def _with_base_defaults(settings: TuneSettings, workspace: Workspace | None) -> TuneSettings:
    """Choose the base if none is set, and add the defaults that follow from it and from the data set's size."""
    recorded = run_of(settings).settings()
    _check_settings(settings, recorded)
    settings = with_method(settings, in_notebook=workspace is not None)
    settings = distillation.with_teacher(settings)
    fitted: dict[str, Any] = {}
    if settings.model is None:
        device = hardware.pick_device(settings.device)
        workspace = workspace or Workspace(NotebookSettings().work_dir, hardware.pick_preset(device))
        settings = settings.replace(model=default_model(workspace, settings))
        if settings.model == presets.BASES["gpu"] and not settings.full:
            fitted = _defaults_for_gpu(settings, device)
    settings = settings.replace(model=absolute_source(str(settings.model), recorded.get("model")))
    if settings.dataset and (path := user_path(settings.dataset)).exists():
        settings = settings.replace(dataset=path.resolve())

    base = base_for(settings)
    if adapter := adapter_to_continue(settings):
        settings = _with_shape_of(Adapter.open(adapter), settings)
    if config := _config_for_full_tuning(settings, base):
        longest, width = max(config.max_position_embeddings, ROTARY_CONTEXT), config.hidden_size
    else:
        theirs = read_config(base, settings.trust_remote_code)
        longest, width = longest_context(theirs), getattr(theirs.get_text_config(), "hidden_size", 4096)
    if (settings.context or 0) > longest:
        raise ForgeError(f"{settings.model} takes {longest:,} tokens. Set context to that, or less.")
    if "grad_accum" not in settings.given():
        fitted |= _default_step(settings, fitted.get("batch_size", settings.batch_size))
    if settings.full:
        fitted["save_every"] = FULL_SAVE_EVERY
    if settings.full and width >= WIDE:  # each new lowest loss is saved too
        fitted["val_every"] = FULL_SAVE_EVERY
    settings = settings.with_defaults(fitted | {"max_lr": _default_rate(width, settings)})
    settings = settings.with_defaults({"min_lr": settings.max_lr / 10})
    settings = settings.replace(context=settings.context or min(longest, CONTEXT))
    if not config:
        return settings
    base.fetch_weights()
    return origins.with_embedding_lr(settings, base.folder)


def _check_settings(settings: TuneSettings, recorded: dict[str, Any]) -> None:
    if settings.use_4bit and settings.parallel == "fsdp":
        raise ForgeError("fsdp cannot divide 4-bit weights. Set parallel to ddp, or leave use_4bit off.")
    for name in ADAPTER_SETTINGS:
        default = TuneSettings.model_fields[
            name
        ].default  # a full run records it too, and it may since have changed
        if settings.full and getattr(settings, name) not in (default, recorded.get(name, default)):
            raise ForgeError(f"{name} is for adapters, and full trains every weight. Leave one of them out.")


def _with_shape_of(adapter: Adapter, settings: TuneSettings) -> TuneSettings:
    """Give `settings` the rank, scale and precision of the adapter that they continue. Refuse others."""
    stored = read_json(adapter.folder / ADAPTER_CONFIG)
    own = {"lora_rank": stored["r"], "lora_alpha": stored["lora_alpha"], "use_4bit": adapter.use_4bit}
    if changes := differences(own | {"lora_targets": "all"}, settings.given()):
        raise ForgeError(
            f"{settings.model} is an adapter, which trains on in its own shape:{changes}\nLeave that out, or merge "
            "it with `forge-lab export`, and give what that writes."
        )
    return settings.with_defaults(own)


def _default_rate(width: int, settings: TuneSettings) -> float:
    """Return the usual rate at 7B, scaled to the model's width: Adam's best rate falls as the width grows."""
    rate = 2e-5 * (4096 / width) if settings.full else 2e-4 * (4096 / width) ** 0.75
    return float(f"{rate * RATE_SHARES[str(settings.method)][settings.full]:.1e}")


def _default_step(settings: TuneSettings, batch_size: int) -> dict[str, int]:
    """Return `batch_size` and `grad_accum` for steps of 2, 4, 8 or 16 examples, by the size of the data set."""
    count = enough = LARGEST_STEP * STEPS_AN_EPOCH
    if settings.method == "grpo":
        count = PROMPTS_A_STEP * STEPS_AN_EPOCH
    elif settings.dataset:
        corpus = Corpus([settings.dataset])
        count = sum(
            1 for _ in islice(corpus.records("train") if settings.method == "dpo" else corpus, enough)
        )
    examples = 2 ** int(math.log2(max(count / STEPS_AN_EPOCH, 2)))
    return {"batch_size": min(batch_size, examples), "grad_accum": max(examples // batch_size, 1)}


def _defaults_for_gpu(settings: TuneSettings, device: torch.device) -> dict[str, Any]:
    """Return defaults that suit the gpu preset's model to the GPU's memory."""
    if device.type != "cuda":
        return {}
    memory_gb = torch.cuda.get_device_properties(device).total_memory / 2**30
    fitted: dict[str, Any] = {
        "use_4bit": memory_gb < BF16_NEEDS_GB,
        "grad_checkpoint": memory_gb < ACTIVATIONS_NEED_GB,
    }
    if not settings.sets_batch:
        rows = (0.75 * memory_gb - WEIGHTS_GB) / WEIGHTS_GB * 2048 / (settings.context or CONTEXT)
        fitted["batch_size"] = 8 if rows >= 8 else 4 if rows >= 4 else 2  # with 16, much would be padding
    return fitted


# The data


def _conversations(dataset: str, rules: Rules) -> tuple[list[Conversation], list[Conversation]]:
    """Read a data set's conversations for training, and those of its own validation split."""

    def checked(documents: Iterable[Document]) -> Iterable[Conversation]:
        for document in documents:
            if not isinstance(document, list):
                raise ForgeError(
                    f"{dataset} holds {'plain text' if isinstance(document, str) else 'token ids'}. "
                    "Give JSON Lines with the fields instruction, input and output."
                )
            yield document

    corpus = rules.corpus([dataset])
    train, val = list(checked(corpus)), list(checked(corpus.validation()))
    for note, count in (+corpus.notes).items():
        logger.warning("%s: %d %s.", dataset, count, note)
    return train, val


def _migration_pairs(rules: Rules) -> tuple[list[Conversation], list[Conversation]]:
    """Return the kit's own pairs as conversations, for training and for validation."""
    parts = pairs.split([*pairs.generate(), *(pairs.leftovers() if rules.leftover_pairs else ())])
    train, val = (
        [exchange(pair.instruction, pair.input, pair.output) for pair in parts[name]]
        for name in ("train", "val")
    )
    return train, val


# The model


def _config_for_full_tuning(settings: TuneSettings, base: ModelFiles) -> ModelConfig | None:
    """Return the shape of a base that is tuned in full as our `Transformer` or as the user's own model, else None."""
    if base.needs_builder and not settings.full:
        raise ForgeError(
            f"{settings.model} is a model of your own, and adapters need a standard one. Set full."
        )
    config = (
        (stored_shape(base.folder) if base.needs_builder else own_config(base)) if settings.full else None
    )
    if config and config.ternary:
        raise ForgeError(f"{settings.model} is ternary. Give a dense model, or go on with `forge-lab qat`.")
    if config and config.bidirectional:
        raise ForgeError(f"{settings.model} is a diffusion model. Give one that predicts the next token.")
    return config


def _full_model(
    base: ModelFiles, config: ModelConfig, settings: TuneSettings, data: TrainingData, build: Builder | None
) -> Any:
    """Load the base as our `Transformer`, or as the user's own model."""
    with torch.device("meta"):
        outline = CrossEntropy(Transformer(config))
    memory.check_fits(outline, settings, 2, hardware.pick_device(settings.device))  # before any download
    base.fetch_weights()
    model = origins.load(base.folder, settings, build)
    if isinstance(model, Transformer):
        # Its context grows to the longest example, whose positions tuning teaches it.
        examples = (part[index] for part in (data.train, data.val) for index in range(len(part)))
        longest = min(max(len(example.input_ids) + 1 for example in examples), settings.context or CONTEXT)
        if settings.method == "grpo":
            longest = min(longest + settings.gen_length, max(config.max_position_embeddings, ROTARY_CONTEXT))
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
    """Load the base with an adapter on the same weights as `checkpoint`'s, or the one to continue, or a new one."""
    continued = adapter_to_continue(settings)
    if checkpoint:
        Adapter.open(checkpoint).checked(base)
    accelerator = Accelerator.choose(settings.replace(compile=False))
    device, dtype = accelerator.device, accelerator.dtype
    if settings.parallel == "fsdp" and processes.world_size() > 1:
        device = torch.device("cpu")  # `fit` moves it a layer at a time
        if torch.__version__ < "2.9":  # its FSDP2 may want frozen and trained weights in one precision
            dtype = torch.float32
    base = origins.keep_base_in(run_of(settings), base)
    network = load_network(
        base, device, dtype, use_4bit=settings.use_4bit, trust_remote_code=settings.trust_remote_code
    )
    like = checkpoint or continued
    tokens = [] if like else untrained_tokens(CausalModel(network), data)
    model = LoraModel(base, settings, device, dtype, network, tokens=tokens, like=like)
    if continued:
        model.load_weights(continued)
    return model
