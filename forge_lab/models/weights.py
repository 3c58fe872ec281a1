"""A model's tensors in a Hugging Face folder: safetensors or pytorch_model.bin, in one file or in several."""

import pickle
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from forge_lab.errors import ForgeError, first_line
from forge_lab.models.custom_modules import own_tensors
from forge_lab.paths import refuse_pointer
from forge_lab.storage import read_json

WEIGHTS_FILE = "model.safetensors"
PICKLED_FILE = "pytorch_model.bin"


def tensors_to_store(model: nn.Module, stored_name: Callable[[str], str] = str) -> dict[str, Tensor]:
    """The parameters and persistent buffers by their names in the files. A tied one has only its first name."""
    return {stored_name(names[0]): tensor for tensor, names in _state(model)}


def save_weights(tensors: Mapping[str, Tensor], folder: Path) -> None:
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_cpu, folder / WEIGHTS_FILE, metadata={"format": "pt"})


@torch.no_grad()
def load_weights(
    model: nn.Module, folder: Path, stored_name: Callable[[str], str] = str, *, invert_scales: bool = False
) -> None:
    """Copy the folder's tensors into the model one at a time, so that it is never in memory twice.

    A tied weight may be stored under any of its names, or under several. `stored_name` maps a parameter's
    name to the one in the files. `invert_scales` is for packed ternary layers whose stored scales multiply.
    """
    state = _state(model)
    targets = {stored_name(name): tensor for tensor, names in state for name in names}
    missing, extra = {id(tensor): stored_name(names[0]) for tensor, names in state}, []
    for name, tensor in stored_tensors(folder):
        target = targets.get(
            name, targets.get(f"model.{name}")
        )  # a model saved without its head has no prefix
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
            f"Missing: {_some(missing.values())}. Extra: {_some(extra)}."
        )


def stored_tensors(folder: Path, only: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in the folder with its name, or `only` those named. A .bin file cannot run code."""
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
    """The files that transformers would choose: safetensors before .bin, and one file before an index."""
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


def _state(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each parameter and persistent buffer once, with all of its names."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in own_tensors(module).items():
            found.setdefault(id(tensor), (tensor, []))[1].append(f"{path}.{name}" if path else name)
    return list(found.values())


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "") or "none"
