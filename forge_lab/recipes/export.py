"""Export a trained model for transformers or llama.cpp. The files are read back and checked before they are kept."""

import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError
from torch import Tensor

from forge_lab.checksums import STATE_FILE
from forge_lab.data.conversations.chat import CONFIG_FILE, GENERATION_FILE, with_taught_end_ids
from forge_lab.data.tokenizer import DEFINITION, Tokenizer, tokenizer_in
from forge_lab.errors import ForgeError
from forge_lab.models import LanguageModel, ModelConfig, Transformer
from forge_lab.models.adapter import Adapter, merge_adapter
from forge_lab.models.causal import load_network, quietly, read_config
from forge_lab.models.families import FAMILIES, OWN_TYPE, OtherArchitectureError
from forge_lab.models.files import ModelFiles
from forge_lab.models.rope_spellings import add_rope_spellings
from forge_lab.models.ternary import effective_weights, pack
from forge_lab.paths import user_path
from forge_lab.recipes.loading import base_of, load_causal, model_folder, own_config, write_origin
from forge_lab.runs import Run
from forge_lab.settings import ExportSettings
from forge_lab.storage import atomic_folder

logger = logging.getLogger(__name__)
# The largest relative error of the logits. Rounding the weights causes a tenth of this, or less.
TOLERANCES = {"hf": 1e-4, "F16": 0.02, "TQ2_0": 0.02, "TQ1_0": 0.02, "Q8_0": 0.25}
TOLERANCES |= {"merged": 1e-3, "merged in 16 bits": 0.1}
PROBE_TOKENS = 16
FP32_UP_TO = 4e9  # bytes of a base's files. 16 bits round part of an adapter away, but fp32 doubles the size.


@dataclass(frozen=True)
class Export:
    """The result of `export`: the source folder, the path written, and a description of its format."""

    source: Path
    path: Path
    layout: str

    @property
    def size(self) -> int:
        """The export's size on disk, in bytes."""
        return sum(
            file.stat().st_size for file in (self.path.iterdir() if self.path.is_dir() else [self.path])
        )

    def __str__(self) -> str:
        return (
            f"Wrote {self.path} ({self.layout}, {self.size / 1e6:,.1f} MB) from {self.source}. "
            "Read back, every tensor matches, and so do the logits."
        )


def export(source: str | Path, out: str | Path, settings: ExportSettings) -> Export:
    """Export the model that `generate` would load from `source`. An adapter is merged into its base.

    Args:
        source: A run directory, a checkpoint, a model's or an adapter's folder, or a name on the Hub.
        out: A path that does not exist yet, outside any run's checkpoints. For `hf` it may also be an empty folder.
        settings: The format, and a GGUF's type.
    """
    named, to_gguf = user_path(out).absolute(), settings.to == "gguf"
    out = Path(os.path.realpath(named))
    if not to_gguf and (settings.gguf_type or out.suffix == ".gguf"):
        raise ForgeError("gguf_type and a name that ends in .gguf are for `--to gguf`. Add that.")
    _refuse_in_checkpoints(Path(os.path.normpath(named)), out)
    _refuse_existing(out, to_gguf)
    folder = model_folder(source)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_folder(out.parent if to_gguf else out, last=CONFIG_FILE) as aside:
            if to_gguf:
                layout = _to_gguf(folder, aside / out.name, settings)
            else:
                layout = _to_hf(folder, aside, settings)
                write_origin(folder, aside, out)
            _refuse_existing(out, to_gguf, aside)  # again: an export may take minutes
    except (OSError, SafetensorError) as error:
        raise ForgeError(f"Cannot write {out} ({error}). Check the path, and the room on the disk.") from None
    return Export(folder, out, layout)


def unused_name(path: str | Path) -> Path:
    """Return `path` if nothing is there, or else the first free one of `NAME-2`, `NAME-3`, … before any `.gguf`."""
    path = user_path(path)
    stem = path.name.removesuffix(".gguf")
    numbered = (path.with_name(f"{stem}-{n}{path.name[len(stem) :]}") for n in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def _refuse_in_checkpoints(*spellings: Path) -> None:
    """Raise if a path, as it was typed or with its links followed, is among the checkpoints that a run prunes."""
    for path in spellings:
        for folder in (path, *path.parents):
            run = Run(folder.parent)
            if (folder / STATE_FILE).is_file() or (folder == run.checkpoints_dir and run.exists()):
                raise ForgeError(
                    f"{path} is among a run's checkpoints, which training replaces and deletes. "
                    f"Choose a path outside {folder if folder == run.checkpoints_dir else folder.parent}."
                )


def _refuse_existing(out: Path, to_gguf: bool, aside: Path | None = None) -> None:
    """Raise if anything is at `out`, but for an hf export's folder that is empty or holds only `aside`."""
    if os.path.lexists(out) and (to_gguf or not out.is_dir() or set(out.iterdir()) - {aside}):
        raise ForgeError(f"{out} exists, and an export replaces nothing. Choose another path, or delete it.")


def _to_hf(folder: Path, out: Path, settings: ExportSettings) -> str:
    """Write a folder for transformers, and return a description of it."""
    if own_config(files := ModelFiles.open(folder)) is None:
        return _merge_to_hf(files, out, settings.trust_remote_code)
    model = _load(folder)
    digests = _digests(effective_weights(model))
    (pack(model) if model.config.ternary else model).save_pretrained(out)
    if tokenizer := tokenizer_in(folder):
        tokenizer.save_pretrained(out)
        if model.config.model_type in FAMILIES:
            _warn_of_other_ids(tokenizer, out)
    config, logits = model.config, _probe(model)
    del model  # or it would be in memory twice

    written = Transformer.from_pretrained(out)
    _check_tensors(_differing(digests, effective_weights(written)))
    _check_logits(_probe(written), logits, "hf")
    if config.model_type == OWN_TYPE:
        return f"{'a diffusion model' if config.bidirectional else 'a mix of features'} that only forge_lab loads"
    family = "LLaDA" if config.bidirectional else FAMILIES[config.model_type].name
    return f"{family} with BitNet layers" if config.ternary and family != "BitNet" else family


def _merge_to_hf(files: ModelFiles, out: Path, trust_remote_code: bool) -> str:
    """Write an adapter merged into its base, or any model that only transformers loads. Return a description."""
    adapter, cpu = Adapter.open(files.folder) if files.is_adapter else None, torch.device("cpu")
    base = base_of(adapter) if adapter else files
    config = read_config(base, trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise ForgeError(
            f"{base.name} is stored quantised, so it cannot be rewritten. Use {files.folder} as it is."
        )
    dtype = torch.float32 if adapter and base.size <= FP32_UP_TO else config.dtype or torch.bfloat16
    model, tokenizer = load_causal(files, cpu, trust_remote_code, to_export=dtype)
    logits, layout = _probe(model), config.model_type
    if adapter:
        model.network = merge_adapter(model.network)
        layout = f"an adapter merged into {'the unquantised base' if adapter.use_4bit else 'its base'}"
    model.save_pretrained(out)
    add_rope_spellings(out)
    if tokenizer:
        tokenizer.save_pretrained(out)
    digests = _digests(model.named_parameters())
    del model  # or it would be in memory twice

    written, _ = load_causal(ModelFiles.open(out), cpu, trust_remote_code, to_export=dtype)
    _check_logits(_probe(written), logits, "merged" if dtype == torch.float32 else "merged in 16 bits")
    _check_tensors(_differing(digests, written.named_parameters()))
    return f"{layout}, {str(dtype).removeprefix('torch.')}"


def _to_gguf(folder: Path, path: Path, settings: ExportSettings) -> str:
    """Write a GGUF file, and return its type."""
    from forge_lab.models import gguf_file  # training needs no gguf package

    is_adapter = ModelFiles.open(folder).is_adapter
    try:
        config = ModelConfig.from_pretrained(base_of(Adapter.open(folder)).folder if is_adapter else folder)
    except OtherArchitectureError as error:
        raise ForgeError(
            f"GGUF export takes plain Llamas, Mistrals, Qwens and BitNets. {error.reason}. "
            "Use `--to hf`, and then llama.cpp's own converter."
        ) from None
    kind = settings.gguf_type or ("TQ2_0" if config.ternary else "F16")
    gguf_file.check_exportable(config, kind)  # before the weights are read
    merged = path.with_name(f"{path.name}.merged")
    if is_adapter:
        _to_hf(folder, merged, settings)
        folder = merged
    if (tokenizer := tokenizer_in(folder)) is None:
        raise ForgeError(f"llama.cpp needs a tokenizer, and this model has no {DEFINITION}. Use `--to hf`.")
    model = _load(folder)
    gguf_file.write_gguf(model, tokenizer, path, kind)

    written = gguf_file.WrittenGguf(path)
    _check_tensors(written.differing_tensors(model, kind))
    if config.ternary:  # a GGUF holds the weights, and llama.cpp rounds the activations differently
        weights = dict(effective_weights(model))
        model = Transformer.from_weights(replace(model.config, ternary=None), weights.pop)
    logits = _probe(model)
    del model
    _check_logits(_probe(written.to_model(config)), logits, kind)
    if is_adapter:
        shutil.rmtree(merged)
    return kind


def _load(folder: Path) -> Transformer:
    """Load a model as our `Transformer`, and raise if it is unfit for export."""
    model = Transformer.from_pretrained(folder)
    _check_matches_transformers(model.config)
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise ForgeError(f"{name} in {folder} is not finite. Export an earlier checkpoint.")
    # Without a generation config, other software would not stop at the tokens that end a tuned answer.
    if not (folder / GENERATION_FILE).is_file() and (tokenizer := tokenizer_in(folder)):
        model.update_config(eos_token_id=with_taught_end_ids(model.config.end_ids, tokenizer))
    return model


@torch.no_grad()
def _check_matches_transformers(config: ModelConfig) -> None:
    """Refuse if our transformer no longer computes what its family does, because its source was edited.

    A checkpoint cannot record that. So compare a tiny model that has the same features with transformers'.
    """
    if config.model_type not in FAMILIES:
        return
    tiny = replace(
        config,
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=max(config.max_position_embeddings, PROBE_TOKENS),
        head_size=None,
        ternary=None,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = Transformer(tiny)
    for weight in model.parameters():
        weight.mul_(10 if weight.ndim > 1 else 1)  # initial attention is too uniform to show a change
    with TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        peer = load_network(
            ModelFiles.open(scratch), torch.device("cpu"), torch.float32, trust_remote_code=False
        )
        ids = torch.arange(PROBE_TOKENS)[None]
        same = torch.allclose(model(ids), peer(ids).logits, atol=1e-3)
    if not same:
        raise ForgeError(
            f"forge_lab's transformer gives other logits than transformers' {FAMILIES[tiny.model_type].name}, so "
            "an export would run as another model. If you edited its code, use the checkpoint with that code."
        )


def _warn_of_other_ids(tokenizer: Tokenizer, folder: Path) -> None:
    """Warn if AutoTokenizer gives other ids. For some families, such as Qwen2, it ignores parts of tokenizer.json."""
    from transformers import AutoTokenizer

    sample = "It's 12345.\n\n    def f(self, x=[1.5e-3]):\n\treturn self.name  # naïve 日本語\n"
    with quietly():
        found = AutoTokenizer.from_pretrained(folder)(sample, add_special_tokens=False).input_ids
    if found != tokenizer.encode(sample):
        logger.warning(
            "AutoTokenizer gives this family's models its own tokenizer class, and so other ids than in training. "
            "Load the export's tokenizer with PreTrainedTokenizerFast.from_pretrained."
        )


@torch.no_grad()
def _probe(model: LanguageModel) -> Tensor:
    """Return the logits, [1, tokens, vocabulary], for a few ids spread over the vocabulary."""
    count = min(PROBE_TOKENS, model.context)
    return model(torch.linspace(0, model.vocab_size - 1, count).long()[None]).float()


def _check_logits(found: Tensor, expected: Tensor, kind: str) -> None:
    error, size = float((found - expected).norm()), float(expected.norm())
    if not error <= TOLERANCES[kind] * size:
        remedy = "Use gguf_type F16, or `--to hf`." if kind == "Q8_0" else "Use the checkpoint as it is."
        raise ForgeError(
            f"Read back, the export's logits differ from the model's by {error / (size or 1):.1%}, "
            f"so it was not kept. {remedy}"
        )


def _check_tensors(differing: list[str]) -> None:
    if differing:
        raise ForgeError(
            f"Read back, the export differs from the model in {differing[0]}, so it was not kept. "
            "Check the disk, and export again."
        )


def _digests(weights: Iterable[tuple[str, Tensor]]) -> dict[str, bytes]:
    """Hash each named weight. Keeping a copy to compare with would double the memory."""
    return {
        name: hashlib.sha256(weight.detach().flatten().view(torch.uint8).numpy().tobytes()).digest()
        for name, weight in weights
    }


def _differing(expected: dict[str, bytes], weights: Iterable[tuple[str, Tensor]]) -> list[str]:
    found = _digests(weights)
    return [name for name in expected | found if expected.get(name) != found.get(name)]
