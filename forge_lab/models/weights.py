"""A model's tensors in a Hugging Face folder: one safetensors file, or several with an index."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from forge_lab.errors import ForgeError
from forge_lab.storage import read_json

WEIGHTS_FILE = "model.safetensors"


def save_weights(model: nn.Module, folder: Path, stored_name: Callable[[str], str] = str) -> None:
    """A tied weight is stored once, under its first name, as transformers does."""
    tensors = {
        stored_name(name): weight.detach().cpu().contiguous() for name, weight in model.named_parameters()
    }
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})


@torch.no_grad()
def load_weights(model: nn.Module, folder: Path, stored_name: Callable[[str], str] = str) -> None:
    """Copy the folder's tensors into the model one at a time, so that it is never in memory twice."""
    missing, extra = {stored_name(name): weight for name, weight in model.named_parameters()}, []
    every = {stored_name(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}
    copies = {}  # some files store a tied weight under both of its names
    for name, tensor in _tensors(folder):
        if name in missing:
            weight = missing.pop(name)
            if weight.shape != tensor.shape:
                raise ForgeError(
                    f"{name} in {folder} has the shape {list(tensor.shape)}, but the config asks for "
                    f"{list(weight.shape)}. Use the config that was saved with these weights."
                )
            if weight.is_floating_point() != tensor.is_floating_point():
                raise ForgeError(f"{name} in {folder} is {tensor.dtype}, which its config does not explain.")
            weight.copy_(tensor)
        elif name in every:
            copies[name] = tensor
        elif not name.endswith(".inv_freq"):  # older Llamas stored RoPE's table
            extra.append(name)
    extra += [name for name, tensor in copies.items() if not torch.equal(every[name], tensor.to(every[name]))]
    if missing or extra:
        raise ForgeError(
            f"The weights in {folder} do not fit its config. Missing: {_some(missing)}. Extra: {_some(extra)}."
        )


def _tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    index = folder / f"{WEIGHTS_FILE}.index.json"
    names = sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else [WEIGHTS_FILE]
    for path in (folder / Path(name).name for name in names):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    yield name, file.get_tensor(name)
        except (SafetensorError, FileNotFoundError) as error:
            raise ForgeError(
                f"Cannot read {path} ({error}). Restore it, or use another checkpoint."
            ) from None


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "") or "none"
