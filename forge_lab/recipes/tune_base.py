"""The base model of a tuning run: choosing it, finding it on resume, and the tokens that it never learnt."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError
from forge_lab.models.adapter import Adapter
from forge_lab.models.causal import CausalModel
from forge_lab.models.files import ModelFiles, UnreachableError
from forge_lab.presets import BASES
from forge_lab.recipes import pretrain
from forge_lab.recipes.loading import base_of, find_model
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run, run_of
from forge_lab.settings import PretrainSettings, TuneSettings
from forge_lab.training.checkpoints import latest_valid_checkpoint

logger = logging.getLogger(__name__)
# Two rows of a table count as untrained if they are this close, as a share of the median distance. The row nearest
# to <|im_end|> is at 0.016 in SmolLM2-135M, and at 0.15 in its instruct model.
UNTRAINED_DISTANCE = 0.05
STAND_IN = "sllm_for_tuning"


def default_model(workspace: Workspace, settings: TuneSettings) -> str | Path:
    """Return the preset's model on the Hub, or notebook 04's under the smoke preset."""
    if not (name := BASES.get(workspace.preset)):
        return pretrained_run(workspace, settings)
    try:
        ModelFiles.open(name).fetch_weights()
    except UnreachableError:
        raise ForgeError(
            f"The default base, {name}, cannot be fetched: there is no network, or the Hub refuses it. "
            f"Check that `hf download {name}` works, or set model to a model's folder or to one of your runs."
        ) from None
    return name


def pretrained_run(workspace: Workspace, settings: TuneSettings) -> Path:
    """Return notebook 04's run in the workspace. Without one, a very small model is pretrained."""
    for name in filter(None, (settings.run_name, pretrain.RUN_NAME)):
        if _is_next_token_model(run := Run(workspace.run_dir(name))):
            return run.path
    logger.info("Notebook 04 has left no model in %s, so a very small one is pretrained now.", run.path)
    small = PretrainSettings(
        run_name=STAND_IN, resume=True, device=settings.device, compile=False, num_workers=0
    )
    result = pretrain.pretrain(pretrain.resolve(small, replace(workspace, preset="smoke")))
    if result.state != "finished":  # the user interrupted it, and does not expect tuning to begin
        raise KeyboardInterrupt
    return result.run.path


def _is_next_token_model(run: Run) -> bool:
    """Return whether the run pretrained an autoregressive model on text, and so has a tokenizer."""
    record = run.record()
    if not (record and record["job"] == "pretrain" and run.checkpoints()):
        return False
    return bool(record["data"]["tokenizer_sha256"]) and record["settings"].get("objective") != "diffusion"


def base_for(settings: TuneSettings) -> ModelFiles:
    """Return the model that `settings.model` names, or the one that a resumed run continues from.

    If it names an adapter that the kit saved, that is the adapter's base. A LoRA run continues from its adapter's
    base, unless the user gives a new location. A full run continues from its own checkpoint.
    """
    run = run_of(settings)
    record = run.record()
    if record and record["job"] == "tune" and (checkpoint := latest_valid_checkpoint(run, weights_only=True)):
        recorded, files = record["settings"]["model"], ModelFiles.open(checkpoint)
        if recorded in (settings.model, record.get("moved", {}).get(settings.model)):
            return base_of(Adapter.open(checkpoint)) if files.is_adapter else files
        if not files.is_adapter:
            raise ForgeError(
                f"{run.path} was tuned from {recorded}. Leave model out to resume it, or choose a new {run.chosen_by}."
            )
    base = find_model(str(settings.model))
    if not base.is_adapter:
        return base
    if settings.full or not (adapter := Adapter.open(base.folder)).fingerprint:
        raise ForgeError(
            f"{settings.model} is an adapter. Merge it with `forge-lab export`, and give what that writes."
        )
    return base_of(adapter)


def adapter_to_continue(settings: TuneSettings) -> Path | None:
    """Return the folder of the adapter that `settings.model` names, if it is one and the run has no checkpoint yet."""
    if run_of(settings).checkpoints() or not (files := find_model(str(settings.model))).is_adapter:
        return None
    return files.folder


def untrained_tokens(base: CausalModel, data: TrainingData) -> list[int]:
    """Return the special tokens in the training examples that the base has not learnt, such as a template's.

    An adapter on the layers alone cannot teach them: no hidden state can favour one of several equal rows of the
    head. The token that ends an answer also counts if the base does not stop at it.
    """
    if not data.tokenizer:
        return []
    used: set[int] = set()
    for index in range(len(data.train)):
        used.update(np.union1d(*data.train[index][:2]).tolist())
    special = used & data.tokenizer.backend.get_added_tokens_decoder().keys()
    tables: set[Tensor] = {base.network.get_input_embeddings().weight, base.head.weight}  # type: ignore[arg-type]
    new_end = {Layout(data.tokenizer).end_id} - set(base.end_ids)
    return [
        token
        for token in sorted(special | new_end)
        if token < base.vocab_size and (token in new_end or any(_is_blank(table, token) for table in tables))
    ]


def _is_blank(table: Tensor, token: int) -> bool:
    """Return whether a row of `table` [vocab, width] is nearly another row, the mean row or zero.

    Tokens that pretraining never saw all got the same gradient. One that was added later starts at the mean or zero.
    """
    row = table[token].float()
    distances = torch.cat([(block.float() - row).norm(dim=1) for block in table.split(4096)])
    nearest = min(distances.kthvalue(2).values, (table.mean(0) - row).norm(), row.norm())
    return bool(nearest <= UNTRAINED_DISTANCE * distances.median())
