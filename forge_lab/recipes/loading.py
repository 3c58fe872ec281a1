"""Resolving a path or a name to a model, and loading it. Every command uses this, so all agree on what a path means."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from forge_lab import hardware
from forge_lab.data.conversations.chat import with_taught_end_ids
from forge_lab.data.tokenizer import Tokenizer, tokenizer_in
from forge_lab.errors import ForgeError, warn_once
from forge_lab.hardware import processes
from forge_lab.hardware.device import inference_dtype
from forge_lab.kernels.narrow import narrow_linears
from forge_lab.models import LanguageModel, ModelConfig, Transformer, as_model
from forge_lab.models.adapter import Adapter, can_merge, merge_adapter
from forge_lab.models.causal import CausalModel, load_network
from forge_lab.models.config import OtherArchitectureError
from forge_lab.models.files import ModelFiles, is_hub_name
from forge_lab.models.interface import Builder
from forge_lab.models.own_model import load_built
from forge_lab.models.parallel import load_tensor_parallel
from forge_lab.models.ternary import pack
from forge_lab.paths import user_path
from forge_lab.recipes.origins import Role, is_outdated, kept
from forge_lab.runs import STAGE_2_DIR, Run, find_run, run_of
from forge_lab.settings import TrainSettings
from forge_lab.storage import read_json, write_json
from forge_lab.training.checkpoints import best_checkpoint, latest_valid_checkpoint
from forge_lab.training.resume import record_if_used
from forge_lab.upgrade import upgrade

ORIGIN_FILE = "origin.json"  # in an export: where its run is, and the fingerprint of that run's data


def find_model(source: str | Path, *, best: bool = False) -> ModelFiles:
    """Find the model that `source` means. Of a model on the Hub, only the small files are fetched.

    Args:
        source: A run's directory or name, a checkpoint, a model's or an adapter's folder, or a name on the Hub
            such as `gpt2`. What is on this machine comes before the Hub. A run means its newest undamaged
            checkpoint, or that of its stage 2 if it has one that is not outdated.
        best: Take the run's checkpoint with the lowest validation loss, and stage 1 before stage 2, as `qat` does.
    """
    if not str(source):
        raise ForgeError("The model's name is empty. Give a run directory, a folder or a name on the Hub.")
    path = find_run(source) or user_path(source)
    if not path.is_dir():
        return ModelFiles.open(source)
    if path.name == "checkpoints" and Run(path.parent).record():
        path, stages = path.parent, [Run(path.parent)]
    else:
        stages = [Run(folder) for folder in (path, path / STAGE_2_DIR) if folder.is_dir()]
        if not best and stages[1:] and is_outdated(stages[1]):
            warn_once(
                f"{stages.pop().path} began from earlier weights, so stage 1 is used. Train stage 2 again."
            )
    for run in stages if best else reversed(stages):
        if run.checkpoints():
            checkpoint = best_checkpoint(run) if best else latest_valid_checkpoint(run, weights_only=True)
            return ModelFiles.open(str(checkpoint))
    if any(run.record() or run.launch() for run in stages):
        raise ForgeError(f"{path} has no checkpoint yet. Train until save_every, or stop the run.")
    return ModelFiles.open(path)


def model_folder(source: str | Path, *, best: bool = False) -> Path:
    """Return the folder of the model that `find_model` finds, with its weights fetched if it is on the Hub."""
    found = find_model(source, best=best)
    if found.revision:
        found.fetch_weights()
    return found.folder


def origin_folder(settings: TrainSettings, role: Role) -> Path | None:
    """Return the folder of `init` or `teacher`: a run's best checkpoint, or the copy that a begun run has kept."""
    if not (source := getattr(settings, role)):
        return None
    record = record_if_used(run := run_of(settings))
    unchanged = record and record["settings"].get(role) == source
    return (kept(run, role) if unchanged else None) or model_folder(source, best=True)


def absolute_source(source: str | Path, recorded: str | None = None) -> str:
    """Return `source` as a run should record it: as an absolute path, unless it is a name on the Hub.

    `recorded` is what the run being resumed has. It distinguishes a deleted folder from a name on the Hub.
    """
    path = (find_run(source) or user_path(source)).resolve()
    is_name = is_hub_name(str(source)) and not path.exists() and str(path) != recorded
    return str(source if is_name else path)


def run_behind(path: Path) -> Run | None:
    """Return the run that `path` is, or is a checkpoint or an export of. A checkpoint may have been deleted since."""
    path = path.resolve()
    run = Run(path.parent.parent if path.parent.name == "checkpoints" else path)
    if run.record_path.is_file():
        return run
    with suppress(ForgeError, OSError):
        origin = read_json(path / ORIGIN_FILE)
        run = Run(os.path.normpath(path / str(origin.get("run"))))
        if (record := run.record()) and record["data"].get("fingerprint") == origin.get("data"):
            return run
    return None


def write_origin(source: Path, aside: Path, out: Path) -> None:
    """Record the run behind `source` in an export, which is being written in `aside` and will be at `out`."""
    if run := run_behind(source):
        data = (run.record() or {})["data"].get("fingerprint")
        write_json(aside / ORIGIN_FILE, {"run": os.path.relpath(run.path, out), "data": data})


def load_model(
    source: str | Path | ModelFiles,
    device: str = "auto",
    *,
    build: Builder | None = None,
    trust_remote_code: bool = False,
) -> tuple[LanguageModel, Tokenizer | None]:
    """Load a model for inference, with its tokenizer if it has one. `llm.load` describes the arguments.

    It becomes our `Transformer` if that implements its architecture. Adapters and the others go through transformers.
    """
    files = source if isinstance(source, ModelFiles) else find_model(source)
    target = hardware.pick_device(device)
    dtype, config = inference_dtype(target), None if build else own_config(files)
    if config is None and processes.world_size() > 1:
        raise ForgeError(
            "An adapter, a model of your own or one that runs through transformers cannot be split across "
            f"processes. Decode {files.name} in one."
        )
    if config is None and not build:
        return load_causal(files, target, trust_remote_code)
    if files.revision:
        files.fetch_weights()
    model: LanguageModel
    try:
        if build:  # it stays in fp32, since a user's code need not work in 16 bits
            model = _load_own(files, build).to(target)
        elif processes.world_size() > 1:
            model = load_tensor_parallel(files.folder, target, dtype)
        elif config and config.ternary == "latent":
            # Packed from fp32: rounded to bf16 first, some weights would get another code.
            model = pack(Transformer.from_pretrained(files.folder)).to(target, dtype)
        else:
            model = Transformer.from_pretrained(files.folder, device=target, dtype=dtype, narrow=True)
    except torch.OutOfMemoryError:
        raise ForgeError(
            f"{files.name} does not fit in this GPU's free memory. Free some, or set device to cpu."
        ) from None
    return model, tokenizer_in(files.folder, trust_remote_code)


def _load_own(files: ModelFiles, build: Builder) -> LanguageModel:
    """Load a user's model. If it names no context, it gets its run's: it may have a table of that many positions."""
    if files.is_adapter:
        raise ForgeError(f"{files.name} is an adapter, whose base is a standard model. Leave build out.")
    model: Any = as_model(load_built(files.folder, build))
    run = run_behind(files.folder)
    trained = (run.record() or {})["settings"] if run else {}
    if trained.get("objective") == "diffusion" and not model.is_diffusion:
        raise ForgeError(
            f"{files.name} was trained to fill masks, and the sampler for that needs a Transformer with a "
            "mask_token_id. Have build change the model that it is given, and train again."
        )
    if model.context == sys.maxsize and trained.get("context"):
        model.context = trained["context"]
    return model


def own_config(files: ModelFiles) -> ModelConfig | None:
    """Return our transformer's config for a model, or None if only transformers can run it."""
    try:
        return None if files.is_adapter else ModelConfig.from_pretrained(files.folder)
    except OtherArchitectureError:
        return None


def load_causal(
    files: ModelFiles, device: torch.device, trust_remote_code: bool, *, to_export: torch.dtype | None = None
) -> tuple[Any, Tokenizer | None]:
    """Load a model through transformers. An adapter's base is held as it was in training, in 4 bits or not.

    A base with a merged adapter becomes our `Transformer`, if that computes the same. With `to_export`, the base
    is held in that type, and the adapter is not merged into it.
    """
    if trust_remote_code:
        files.fetch_code()  # its tokenizer may need some
    dtype = to_export or inference_dtype(device)
    if not files.is_adapter:
        network = load_network(files, device, dtype, trust_remote_code=trust_remote_code)
        if not to_export:
            narrow_linears(network)
        return CausalModel(network).eval(), tokenizer_in(files.folder, trust_remote_code)
    files.fetch_weights()
    adapter = Adapter.open(files.folder)
    base, use_4bit = base_of(adapter), adapter.use_4bit and not to_export
    network = adapter.load(base, device, dtype, use_4bit=use_4bit, trust_remote_code=trust_remote_code)
    # A merged model is quicker, but bf16 and NF4 would round the adapter away.
    merges = dtype == torch.float32 and not (use_4bit or to_export) and can_merge(network)
    if merges:
        network = merge_adapter(network)
        narrow_linears(network)
    tokenizer = tokenizer_in(adapter.folder, trust_remote_code)
    tokenizer = tokenizer or tokenizer_in(base.folder, trust_remote_code)
    if tokenizer and adapter.fingerprint:
        tokenizer.config = upgrade("adapter's tokenizer", tokenizer.config)
    model = CausalModel(network).eval()
    add_taught_end_ids(model, tokenizer)
    return _as_transformer(model, base) if merges else model, tokenizer


def _as_transformer(model: CausalModel, base: ModelFiles) -> LanguageModel:
    """Return our transformer around a merged model's weights, since it decodes faster. Or else return the model."""
    config, weights = None, dict(model.network.named_parameters())
    if type(model.network).__module__.startswith("transformers.models."):  # not the base's own code
        with suppress(ForgeError):
            config = own_config(base)
    if config is None or config.max_position_embeddings != model.context:
        return model
    tied = "lm_head.weight" not in weights
    config = replace(
        config, vocab_size=model.vocab_size, eos_token_id=model.end_ids or None, tie_word_embeddings=tied
    )
    return Transformer.from_weights(config, weights.__getitem__)


def add_taught_end_ids(model: CausalModel, tokenizer: Tokenizer | None) -> None:
    """Make a tuned model also stop at the tokens that tuning ends an answer with. Its base may not list them."""
    if tokenizer:
        ends = with_taught_end_ids(model.end_ids, tokenizer)
        model.end_ids = [ends] if isinstance(ends, int) else ends


def base_of(adapter: Adapter) -> ModelFiles:
    """Find an adapter's base. Its run records the latest location, which an older checkpoint may not know."""
    run = run_behind(adapter.folder)
    latest = run and (run.record() or {})["settings"].get("model")
    return adapter.find_base(latest) if latest else adapter.find_base()
