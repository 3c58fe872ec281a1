"""Reading and writing a model's tensors, and growing a `Transformer`'s vocabulary.

A Hugging Face folder holds the weights as safetensors or pytorch_model.bin, in one file or in several.
"""

import logging
import pickle
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from forge_lab.checksums import refuse_damaged
from forge_lab.errors import ForgeError, differences, first_line
from forge_lab.kernels.narrow import can_narrow, make_narrow, stored_values
from forge_lab.models import custom_modules, families, llada
from forge_lab.models.config import CONFIG_FILE, ModelConfig
from forge_lab.paths import refuse_pointer
from forge_lab.storage import read_json

logger = logging.getLogger(__name__)
_TIED = ("model.embed_tokens.weight", "lm_head.weight")


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers by name. A tied one appears under each of its names.

    Unlike `state_dict`, it returns weights that FSDP has gathered as they are.
    """
    return {
        f"{path}.{name}" if path else name: tensor
        for path, part in module.named_modules(remove_duplicate=False)
        for name, tensor in custom_modules.own_tensors(part).items()
    }


def first_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keep a tied tensor under its first name only."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tensors.items():
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def save_tensors(tensors: Mapping[str, Tensor], folder: Path, stem: str = "model") -> None:
    """Write STEM.safetensors."""
    folder.mkdir(parents=True, exist_ok=True)
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_cpu, folder / f"{stem}.safetensors", metadata={"format": "pt"})


def stored_tensors(
    folder: Path, only: Collection[str] | None = None, *, stem: str = "model"
) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and value of each stored tensor, or of `only` those named. A .bin file cannot run code."""
    refuse_damaged(folder)
    for path in _weight_files(folder, stem):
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


def _weight_files(folder: Path, stem: str) -> list[Path]:
    """Return the files that transformers would choose: safetensors before .bin, and one file before an index."""
    names = f"{stem}.safetensors", "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    for name in names:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict):
                raise ForgeError(f"{index} has no weight_map. Restore it from a copy.")
            return sorted({folder / Path(str(file)).name for file in files.values()})
    raise ForgeError(
        f"Cannot read {folder / names[0]}: it is missing, and so is {names[1]}. "
        "Restore it, or use another checkpoint."
    )


@torch.no_grad()
def copy_tensors(
    targets: Mapping[str, Tensor], stored: Iterable[tuple[str, Tensor]], folder: Path, *, narrow: bool = False
) -> None:
    """Copy the tensors that are `stored` in `folder` one at a time, so that a model is never in memory twice.

    Names, shapes and kinds must agree. A tied target may be stored under any of its names, or under several.
    With `narrow`, a matrix that is stored in bf16 stays at that width where it can.
    """
    missing, extra = {id(tensor): name for name, tensor in first_names(targets).items()}, []
    for name, tensor in stored:
        if (target := targets.get(name)) is None:
            extra.append(name)
        elif target.shape != tensor.shape:
            raise ForgeError(
                f"{name} in {folder} has the shape {list(tensor.shape)}, but the model asks for "
                f"{list(target.shape)}. Use the config or the code that these weights were saved with."
            )
        elif target.is_floating_point() != tensor.is_floating_point():
            raise ForgeError(f"{name} in {folder} is {tensor.dtype}, which its config does not explain.")
        elif missing.pop(id(target), None):
            if narrow and tensor.dtype == torch.bfloat16 and can_narrow(target):
                make_narrow(target, tensor.clone(memory_format=torch.contiguous_format))  # it maps the file
            else:
                target.copy_(tensor)
        elif not torch.equal(held := stored_values(target), tensor.to(held)):
            extra.append([other for other, tied in targets.items() if tied is target][-1])
    if missing or extra:
        raise ForgeError(
            f"The weights in {folder} do not fit its config, or this model. "
            f"Missing: {_list_names(missing.values())}. Extra: {_list_names(extra)}."
        )


def _list_names(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "") or "none"


def load_weights(model: nn.Module, folder: Path, *, narrow: bool = False) -> None:
    """Copy the folder's tensors into a `Transformer`, from the names and scales of the family that saved them."""
    saved = read_json(folder / CONFIG_FILE)
    stored_name = llada.tensor_name if saved.get("model_type") == llada.MODEL_TYPE else str
    targets = {stored_name(name): tensor for name, tensor in named_tensors(model).items()}

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in stored_tensors(folder):
            if name not in targets and f"model.{name}" in targets:  # it was saved without its head
                name = f"model.{name}"
            if name.endswith(".weight_scale") and families.has_inverse_scales(saved):
                tensor = 1 / tensor.float()
            # Neither RoPE's table, which older Llamas stored, nor TRL's value head affects the logits.
            if name in targets or not (name.endswith(".inv_freq") or name.startswith("v_head.")):
                yield name, tensor

    copy_tensors(targets, tensors(), folder, narrow=narrow)


def config_for_weights(folder: Path) -> ModelConfig:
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
    """Refuse a folder that records other custom modules than a `Transformer` has.

    With `allow_standard`, a folder without custom modules passes too, so that a subclass can start from it. So
    does any folder without a record, since other software writes none.
    """
    recorded = read_json(folder / CONFIG_FILE).get(custom_modules.KEY)
    if recorded or (recorded is not None and not allow_standard):
        hooks = custom_modules.find_hooks(model) if isinstance(recorded, dict) else {}
        hooks = {name: text for name, text in hooks.items() if name in recorded}  # the others may only watch
        custom_modules.check_same_modules(recorded, model.custom_modules() | hooks, folder)


def check_initial_weights(model: nn.Module) -> None:
    """Refuse a layer whose tensors would silently lose the values that its `__init__` gave them on "meta"."""
    for name, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        if unsaved := sorted(buffers.keys() & module._non_persistent_buffers_set):
            raise ForgeError(f"The buffer {name}.{unsaved[0]} would hold no values. Compute it in forward.")
        is_torch_layer = type(module).__module__.startswith("torch.nn.modules.") and not isinstance(
            module, nn.ParameterList | nn.ParameterDict
        )
        unset = buffers if is_torch_layer else custom_modules.own_tensors(module)
        if unset and not hasattr(module, "set_initial_weights"):
            raise ForgeError(
                f"{name}.{next(iter(unset))} would lose the value that __init__ gives it. "
                f"Set it in a method of {type(module).__name__} named set_initial_weights."
            )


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
