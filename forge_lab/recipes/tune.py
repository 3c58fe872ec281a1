"""LoRA tuning on instructions: settings to data, model and objective."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from forge_lab import hardware
from forge_lab.data.examples import TrainingData
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.documents import Conversation
from forge_lab.data.tuning import exchange, settle_layout, tuning_data
from forge_lab.errors import ForgeError
from forge_lab.hardware import processes
from forge_lab.migration import pairs
from forge_lab.models.adapter import Adapter
from forge_lab.models.causal import longest_context, read_config
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.recipes.generate import Answerer, answerer
from forge_lab.recipes.loading import add_taught_end_ids, base_of, find_model, tokenizer_of
from forge_lab.recipes.tune_base import MODELS, default_model, kept_in
from forge_lab.recipes.tune_loss import AnswerLoss
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import NotebookSettings, TuneSettings
from forge_lab.training import FitResult, fit
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.integrity import latest_valid_checkpoint
from forge_lab.training.plan import fill_settings, make_plan, resumed_checkpoint, run_of
from forge_lab.training.schedule import SHORTEST_DECAY

__all__ = ["AnswerLoss", "Answerer", "answerer", "build_model", "load_data", "resolve", "schedule", "tune"]

logger = logging.getLogger(__name__)
RUN_NAME = "lora"
CONTEXT = 1024
WARM_UP_SHARE = 0.1
# The gpu preset's model has 15 GB of weights in bf16, and about as much of activations for 2,048 tokens.
BF16_NEEDS_GB, ACTIVATIONS_NEED_GB = 23, 39

PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {"grad_accum": 2, "max_lr": 2e-3, "val_every": 4, "val_steps": 2},
    "cpu": {  # in a few minutes, many small steps on every layer teach more than the defaults do
        **{"lora_targets": "all", "lora_dropout": 0, "grad_accum": 1, "max_lr": 1e-3, "min_lr": 1e-4},
        **{"val_every": 25, "val_steps": 4},
    },
    "gpu": {},
}
PRESET_STEPS = {"smoke": 8, "cpu": 100}  # a CPU has no time for an epoch


def tune(settings: TuneSettings) -> FitResult:
    """The whole job, as notebook 06 does it step by step."""
    settings = resolve(settings)
    data = load_data(settings)
    settings = schedule(settings, data)
    return fit(AnswerLoss(build_model(settings, data)), data, settings)


def resolve(settings: TuneSettings, workspace: Workspace | None = None) -> TuneSettings:
    """Fill what the user did not set: from the run being resumed, then from a notebook's preset."""
    defaults: dict[str, Any] = {}
    if workspace:
        defaults = dict(PRESETS[workspace.preset])
        if settings.run_dir is None:
            # `forge-lab run all` gives notebook 04 the same run_name.
            name = f"{settings.run_name}_{RUN_NAME}" if settings.run_name else RUN_NAME
            settings = settings.replace(run_dir=workspace.run_dir(name))
        steps = PRESET_STEPS.get(workspace.preset)
        if steps and not (settings.given().keys() & {"epochs", "max_steps"} or settings.extra_steps):
            defaults |= {"max_steps": steps, "schedule_steps": max(steps, (settings.warmup_steps or 0) + 1)}
    if "epochs" in settings.given():
        settings = settings.with_defaults({"max_steps": None})  # rather than the resumed run's
    settings = fill_settings(settings, defaults)
    if settings.model is None:
        workspace = workspace or Workspace(
            NotebookSettings().work_dir, hardware.pick_preset(hardware.pick_device(settings.device))
        )
        settings = settings.replace(model=default_model(workspace, settings))
        if settings.model == MODELS["gpu"]:
            settings = settings.with_defaults(_to_fit(hardware.pick_device(settings.device)))
    for name in ("model", "dataset"):
        if (source := getattr(settings, name)) and (path := Path(source).expanduser()).exists():
            settings = settings.replace(**{name: path.resolve()})
    if settings.use_4bit and settings.parallel == "fsdp":
        raise ForgeError("fsdp cannot divide 4-bit weights. Set parallel to ddp, or leave use_4bit off.")
    longest = longest_context(read_config(_base(settings), settings.trust_remote_code))
    if (settings.context or 0) > longest:
        raise ForgeError(f"{settings.model} takes {longest:,} tokens. Set context to that, or less.")
    return settings.replace(context=settings.context or min(longest, CONTEXT))


def load_data(settings: TuneSettings) -> TrainingData:
    """The examples of `dataset` or the kit's training pairs, in the base's tokens. `settings` are resolved."""
    folder = resumed_checkpoint(settings) or _base(settings).folder
    if (tokenizer := tokenizer_of(folder, settings.trust_remote_code)) is None:
        raise ForgeError(f"{settings.model} has no tokenizer. Save one in its folder.")
    settle_layout(tokenizer, settings.chat_template)
    if settings.dataset:
        return tuning_data(_conversations(settings.dataset), tokenizer, settings)
    parts = pairs.split(pairs.generate())
    train, val = (
        [exchange(pair.instruction, pair.input, pair.output) for pair in parts[name]]
        for name in ("train", "val")
    )
    return tuning_data(train, tokenizer, settings, validation=val)


def schedule(settings: TuneSettings, data: TrainingData) -> TuneSettings:
    """Turn `epochs` into a stop step, and give the warm-up its tenth of the schedule."""
    shortest = SHORTEST_DECAY  # so that a short trial is the beginning of a longer run, as in pretraining
    if settings.max_steps is None and settings.extra_steps is None:
        steps, shortest = settings.epochs * len(data.train) // settings.examples_per_step, 2
        settings = settings.replace(max_steps=steps)
    length = settings.schedule_steps or max(
        settings.max_steps or 0, shortest, (settings.warmup_steps or 0) + 1
    )
    warmup = min(math.ceil(WARM_UP_SHARE * length), length - 1)
    return settings.replace(
        schedule_steps=length, warmup_steps=warmup if settings.warmup_steps is None else settings.warmup_steps
    )


def build_model(settings: TuneSettings, data: TrainingData) -> LoraModel:
    """The base with a new adapter, which changes nothing yet. `fit` loads that of a run being resumed."""
    plan = make_plan(schedule(settings, data), data)  # refuses a run_dir before gigabytes are read
    base = _base(settings)
    if plan.checkpoint:
        Adapter.open(plan.checkpoint).checked(base)
    accelerator = Accelerator.choose(settings.replace(compile=False))
    device, dtype = accelerator.device, accelerator.dtype
    if settings.parallel == "fsdp" and processes.world_size() > 1:
        device = torch.device("cpu")  # `fit` moves it a part at a time
        if torch.__version__ < "2.9":  # its FSDP2 may want frozen and trained weights in one precision
            dtype = torch.float32
    model = LoraModel(kept_in(run_of(settings), base), settings, device, dtype)
    if data.vocab_size > model.vocab_size:
        raise ForgeError(
            f"The tokenizer of {settings.model} has {data.vocab_size:,} ids, and the model only "
            f"{model.vocab_size:,}. Save the model with its own tokenizer."
        )
    add_taught_end_ids(model, data.tokenizer)
    return model


def _base(settings: TuneSettings) -> ModelFiles:
    """That of the run's adapter, unless `model` names another place than before."""
    run = run_of(settings)
    record = run.record()
    same = record and record["job"] == "tune" and record["settings"]["model"] == settings.model
    if same and (checkpoint := latest_valid_checkpoint(run, weights_only=True)):
        return base_of(Adapter.open(checkpoint))
    base = find_model(str(settings.model))
    if base.is_adapter:
        raise ForgeError(
            f"{settings.model} is an adapter. Merge it with `forge-lab export`, and give what that writes."
        )
    return base


def _to_fit(device: torch.device) -> dict[str, bool]:
    if device.type != "cuda":
        return {}
    memory_gb = torch.cuda.get_device_properties(device).total_memory / 2**30
    return {"use_4bit": memory_gb < BF16_NEEDS_GB, "grad_checkpoint": memory_gb < ACTIVATIONS_NEED_GB}


def _conversations(dataset: str) -> Iterator[Conversation]:
    corpus = Corpus([dataset])
    for document in corpus:
        if not isinstance(document, list):
            raise ForgeError(
                f"{dataset} holds {'plain text' if isinstance(document, str) else 'token ids'}. "
                "Give JSON Lines with the fields instruction, input and output."
            )
        yield document
    for note, count in (+corpus.notes).items():
        logger.warning("%s: %d %s.", dataset, count, note)
