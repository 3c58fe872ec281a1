"""Saving, loading and growing a `Transformer`'s weights. Its methods call these functions.

A Hugging Face folder holds the weights as safetensors or pytorch_model.bin, in one file or in several.
"""

import logging
import pickle
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from forge_lab.checksums import refuse_damaged
from forge_lab.errors import ForgeError, differences, first_line
from forge_lab.models import custom_modules, families, llada
from forge_lab.models.config import CONFIG_FILE, ModelConfig
from forge_lab.paths import refuse_pointer
from forge_lab.storage import read_json

logger = logging.getLogger(__name__)
WEIGHTS_FILE = "model.safetensors"
PICKLED_FILE = "pytorch_model.bin"
_TIED = ("model.embed_tokens.weight", "lm_head.weight")


def save_model(model: Any, folder: Path, *, with_weights: bool) -> None:
    """Write the model's weights and its config.json, which also records any custom modules."""
    folder.mkdir(parents=True, exist_ok=True)
    hooks = custom_modules.find_hooks(model)
    if hooks and with_weights:  # a sharded model cannot be run by one rank, so all of its hooks count
        ids = torch.arange(8, device=model.lm_head.weight.device).view(2, 4) % model.config.vocab_size
        hooks = hooks if custom_modules.hooks_change_output(model, ids) else {}
    model.config.save_pretrained(folder, model.custom_modules() | hooks)
    if with_weights:
        on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in model.stored_weights().items()}
        save_file(on_cpu, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def tensors_to_store(model: Any) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers by their stored names. A tied one has only its first name."""
    as_llada = model.config.model_type == llada.MODEL_TYPE and not model.custom_modules()
    return {
        llada.tensor_name(names[0]) if as_llada else names[0]: tensor
        for tensor, names in _tensors_and_names(model)
    }


def read_config(folder: Path) -> ModelConfig:
    """Read the folder's config, and untie the head if the stored one differs from the embedding."""
    config = ModelConfig.from_pretrained(folder)
    stored = dict(stored_tensors(folder, _TIED)) if config.tie_word_embeddings else {}
    if len(stored) == len(_TIED) and not torch.equal(*stored.values()):
        logger.warning("%s has a head of its own, although its config ties it. Using that head.", folder)
        return replace(config, tie_word_embeddings=False)  # as transformers does
    return config


def check_config(model: Any, folder: Path) -> None:
    """Refuse a folder whose config describes another architecture than the model's."""
    if changes := differences(
        ModelConfig.from_pretrained(folder).architecture(), model.config.architecture()
    ):
        raise ForgeError(f"{folder} holds another model:{changes}\nUse its config, or a new run_dir.")


def check_modules(model: Any, folder: Path, *, allow_standard: bool) -> None:
    """Refuse a folder that records other custom modules than the model has.

    With `allow_standard`, a folder without custom modules passes too, so that a subclass can start from it. So
    does any folder without a record: other software writes none, nor did our first release.
    """
    recorded = read_json(folder / CONFIG_FILE).get(custom_modules.KEY)
    if recorded or (recorded is not None and not allow_standard):
        hooks = {
            name: text
            for name, text in custom_modules.find_hooks(model).items()
            if isinstance(recorded, dict) and name in recorded
        }
        custom_modules.check_same_modules(recorded, model.custom_modules() | hooks, folder)


@torch.no_grad()
def load_weights(model: nn.Module, folder: Path) -> None:
    """Copy the folder's tensors into the model one at a time, so that it is never in memory twice.

    A tied weight may be stored under any of its names, or under several.
    """
    saved, state = read_json(folder / CONFIG_FILE), _tensors_and_names(model)
    stored_name = llada.tensor_name if saved.get("model_type") == llada.MODEL_TYPE else str
    invert_scales = families.has_inverse_scales(saved)
    targets = {stored_name(name): tensor for tensor, names in state for name in names}
    missing, extra = {id(tensor): stored_name(names[0]) for tensor, names in state}, []
    for name, tensor in stored_tensors(folder):
        # A model that was saved without its head has no "model." prefix.
        target = targets.get(name, targets.get(f"model.{name}"))
        if target is None:
            # Neither RoPE's table, which older Llamas stored, nor TRL's value head affects the logits.
            if not name.endswith(".inv_freq") and not name.startswith("v_head."):
                extra.append(name)
            continue
        if invert_scales and name.endswith(".weight_scale"):
            tensor = 1 / tensor.float()
        if target.shape != tensor.shape:
            raise ForgeError(
                f"{name} in {folder} has the shape {list(tensor.shape)}, but the config asks for "
                f"{list(target.shape)}. Use the config that was saved with these weights."
            )
        if target.is_floating_point() != tensor.is_floating_point():
            raise ForgeError(f"{name} in {folder} is {tensor.dtype}, which its config does not explain.")
        if missing.pop(id(target), None):
            target.copy_(tensor)
        elif not torch.equal(target, tensor.to(target)):
            extra.append(next(stored_name(names[-1]) for tied, names in state if tied is target))
    if missing or extra:
        raise ForgeError(
            f"The weights in {folder} do not fit its config. "
            f"Missing: {_list_names(missing.values())}. Extra: {_list_names(extra)}."
        )


@torch.no_grad()
def load_state(module: nn.Module, folder: Path) -> None:
    """Copy the folder's tensors into any module. Names and shapes must agree."""
    state = {names[0]: tensor for tensor, names in _tensors_and_names(module)}
    stored = dict(stored_tensors(folder))
    for name in sorted(state.keys() | stored.keys()):
        was, now = (list(each[name].shape) if name in each else "absent" for each in (stored, state))
        if was != now:
            raise ForgeError(
                f"{folder} holds another model:\n  {name}: was {was}, now {now}\nUse that one, or a new run_dir."
            )
    for name, tensor in state.items():
        tensor.copy_(stored[name])


@torch.no_grad()
def add_token_rows(model: Any, ids: Sequence[int]) -> None:
    """Give new token `ids` a row in the embedding and the head, which grow if they are too short.

    Each row starts near the mean of the old ones, so the model's predictions barely change.
    """
    if not ids:
        return
    config, embedding = model.config, model.model.embed_tokens
    size = max(config.vocab_size, max(ids) + 1)
    model.update_config(
        vocab_size=size, embedding_size=config.embedding_size and max(config.embedding_size, size)
    )
    rows, generator = model.config.embedding_rows, torch.Generator().manual_seed(0)
    for layer in (embedding,) if config.tie_word_embeddings else (embedding, model.lm_head):
        old = layer.weight
        mean = old.mean(0)
        grown = torch.cat([old, mean.expand(rows - len(old), -1)])
        noise = torch.randn(len(ids), old.shape[1], generator=generator, device="cpu").to(old)
        grown[list(ids)] = mean + 0.1 * old.std(0) * noise  # noise, so that the new tokens differ
        layer.weight = nn.Parameter(grown, old.requires_grad)
    embedding.num_embeddings = model.lm_head.out_features = rows
    if config.tie_word_embeddings:
        model.lm_head.weight = embedding.weight


def stored_tensors(folder: Path, only: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and value of each stored tensor, or of `only` those named. A .bin file cannot run code."""
    refuse_damaged(folder)
    for path in _weight_files(folder):
        try:
            with path.open("rb") as raw:
                refuse_pointer(path, raw.read(64))
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    yield from ((name, file.get_tensor(name)) for name in names if not only or name in only)
                continue
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            content = None
        except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
            raise ForgeError(
                f"Cannot read {path} ({first_line(error)}). Restore it, or use another checkpoint."
            ) from None
        if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
            raise ForgeError(
                f"{path} is damaged, or holds more than named tensors. Other objects are not loaded, because "
                "that could run code. Restore it, or save the model again with save_pretrained."
            )
        yield from ((name, tensor) for name, tensor in content.items() if not only or name in only)


def _weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would choose: safetensors before .bin, and one file before an index."""
    for name in (WEIGHTS_FILE, PICKLED_FILE):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict):
                raise ForgeError(f"{index} has no weight_map. Restore it from a copy.")
            return sorted({folder / Path(str(file)).name for file in files.values()})
    raise ForgeError(
        f"Cannot read {folder / WEIGHTS_FILE}: it is missing, and so is {PICKLED_FILE}. "
        "Restore it, or use another checkpoint."
    )


def _tensors_and_names(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Return each parameter and persistent buffer once, with all of its names."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in custom_modules.own_tensors(module).items():
            found.setdefault(id(tensor), (tensor, []))[1].append(f"{path}.{name}" if path else name)
    return list(found.values())


def _list_names(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "") or "none"
