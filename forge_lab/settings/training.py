"""Settings of the training loop, and of the jobs that use it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import Field, PositiveFloat, PrivateAttr, field_validator, model_validator

from forge_lab.errors import suggestion
from forge_lab.paths import user_path
from forge_lab.settings.base import Settings
from forge_lab.settings.fim import FimSettings
from forge_lab.settings.notebook import Device, Seed

T = TypeVar("T", bound="TrainSettings")
NAMED_SIZES = ("tiny", "100M", "150M", "1B", "3B", "10B")  # those of `forge_lab.models.named_config`
OPEN_ENDED_STEPS = 100_000  # the default schedule of a run without max_steps
LONGEST_WARMUP = 300


class TrainSettings(Settings):
    """Settings of the training loop, `fit`, for any model and data."""

    # A resumed run does not take these from run.json: they apply only to the command that gives them.
    PER_START: ClassVar[frozenset[str]] = frozenset(
        {"run_dir", "resume", "extra_steps", "device", "compile", "report_to"}
    )
    # These may change when a run is resumed. Changing any other setting is refused.
    CHANGEABLE: ClassVar[frozenset[str]] = PER_START | {
        *("run_name", "max_steps", "num_workers", "grad_checkpoint", "parallel"),
        *("log_every", "save_every", "val_every", "keep_last"),
        *("batch_size", "grad_accum"),  # if their product stays the same
    }
    WARMUP_SHARE: ClassVar[float] = 0.1

    run_dir: Path | None = Field(None, description="folder for the run's settings, log and checkpoints")
    run_name: str | None = Field(None, description="the run's label in charts; if none, the folder's name")
    resume: bool = Field(False, description="continue the run in run_dir, with its settings, if there is one")
    max_steps: int | None = Field(None, ge=1, description="the step to stop at; if none, train until stopped")
    extra_steps: int | None = Field(None, ge=1, description="resume, and train this many steps more")
    batch_size: int = Field(4, ge=1, description="examples in one forward pass (a micro-batch)")
    grad_accum: int = Field(
        8, ge=1, le=2**20, description="micro-batches in one optimizer step, over all processes"
    )
    optimizer: Literal["adamw", "muon"] = Field(
        "adamw", description="adamw, or muon for the matrices inside the layers"
    )
    max_lr: float = Field(3e-4, gt=0, description="learning rate after the warm-up")
    min_lr: float = Field(3e-5, ge=0, description="learning rate at the end of the schedule, and after it")
    embedding_lr: float | None = Field(
        None, gt=0, description="the embedding's learning rate after the warm-up; if none, max_lr"
    )
    norm_lr: float | None = Field(
        None, gt=0, description="the learning rate of the norms' gains after the warm-up; if none, max_lr"
    )
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="the decay of adamw's mean gradient")
    adam_beta2: float = Field(0.95, ge=0, lt=1, description="the decay of adamw's mean squared gradient")
    quick_muon: bool = Field(False, description="orthogonalise in three coarse iterations instead of five")
    muon_momentum: float | None = Field(
        None, ge=0, lt=1, description="muon's momentum; if none, 0.85 in a short run and up to 0.95"
    )
    warmup_steps: int | None = Field(
        None, ge=0, description="steps over which the learning rate rises; if none, a share of the schedule"
    )
    schedule: Literal["cosine", "wsd"] = Field("cosine", description="cosine, or wsd (warmup-stable-decay)")
    schedule_steps: int | None = Field(
        None,
        ge=1,
        description="the step at which the learning rate reaches min_lr; if none, the run's last step",
    )
    decay_share: float = Field(
        0.2,
        gt=0,
        le=1,
        description="with wsd, the share of the steps after the warm-up over which the learning rate falls",
    )
    weight_decay: float = Field(
        0.1, ge=0, description="weight decay of the matrices; norms and embeddings have none"
    )
    grad_clip: float = Field(1.0, ge=0, description="largest gradient norm; 0 turns clipping off")
    grad_checkpoint: bool = Field(False, description="recompute activations: less memory, slower steps")
    dtype: Literal["bf16", "fp16", "fp32"] = Field("bf16", description="precision on a GPU; a CPU uses fp32")
    compile: bool | None = Field(None, description="use torch.compile; if none, on a GPU only")
    parallel: Literal["ddp", "fsdp"] = Field(
        "ddp",
        description="with several processes: ddp copies the model to each, and fsdp shards it across them",
    )
    num_workers: int = Field(2, ge=0, description="processes that prepare batches; on a CPU, none unless set")
    log_every: int = Field(10, ge=1, description="steps between rows of the log")
    report_to: Literal["tensorboard", "wandb", "tensorboard,wandb", "wandb,tensorboard"] | None = Field(
        None, description="also send the log to tensorboard, wandb, or both (separated by a comma)"
    )
    save_every: int = Field(500, ge=1, description="steps between checkpoints")
    keep_last: int = Field(
        3, ge=0, description="recent checkpoints to keep besides the best one; 0 keeps all"
    )
    val_every: int = Field(250, ge=1, description="steps between validations")
    val_examples: int = Field(80, ge=1, description="examples in one validation")
    seed: Seed = 0
    device: Device = "auto"
    _chosen: frozenset[str] | None = PrivateAttr(None)

    @property
    def chosen(self) -> frozenset[str]:
        """The settings that the user or a preset chose. The others are defaults, some of which follow from these."""
        return frozenset(self.model_fields_set) if self._chosen is None else self._chosen

    def with_chosen(self: T, names: Iterable[str]) -> T:
        """Return a copy in which only `names` count as `chosen`."""
        copy = self.model_copy()
        copy._chosen = frozenset(names)
        return copy

    def with_defaults(self: T, defaults: Mapping[str, Any]) -> T:
        filled = super().with_defaults(defaults)
        return filled if self._chosen is None else filled.with_chosen(self._chosen)

    def replace(self: T, **changes: Any) -> T:
        changed = super().replace(**changes)
        if self._chosen is None:
            return changed
        return changed.with_chosen(
            self._chosen | {n for n in changes if getattr(changed, n) != getattr(self, n)}
        )

    @property
    def examples_per_step(self) -> int:
        """The global batch size: examples in one optimizer step, over all ranks."""
        return self.batch_size * self.grad_accum

    @property
    def sets_batch(self) -> bool:
        """Whether `batch_size` or `grad_accum` is set, and so must not be fitted to the GPU."""
        return bool({"batch_size", "grad_accum"} & self.model_fields_set)

    def planned(self) -> dict[str, Any]:
        """Return the settings that follow from the run's length: each as it was set, or else its default."""
        length = self.schedule_steps or max(self.max_steps or OPEN_ENDED_STEPS, (self.warmup_steps or 0) + 1)
        defaults = {
            "schedule_steps": length,
            "warmup_steps": min(math.ceil(self.WARMUP_SHARE * length), LONGEST_WARMUP, length - 1),
            # Averaging gradients over more than a small part of a short run slows learning.
            "muon_momentum": round(min(max(1 - 30 / length, 0.85), 0.95), 3),
        }
        return {
            name: default if (value := getattr(self, name)) is None else value
            for name, default in defaults.items()
        }

    @model_validator(mode="after")
    def _check_step_limit(self) -> TrainSettings:
        if self.max_steps is not None and self.extra_steps is not None:
            raise ValueError("Give max_steps (the step to stop at) or extra_steps (how many more), not both.")
        return self


class ShapeSettings(Settings):
    """The shape of a new model: a `config` or a `depth`, and any changes to it."""

    config: str | None = Field(
        None,
        description=f"{', '.join(NAMED_SIZES)} or a config.json; if none, 100M on a GPU and tiny on a CPU",
    )
    depth: int | None = Field(
        None,
        ge=1,
        le=512,
        description="instead of config: this many layers, and as many heads of 64 features",
    )
    hidden_size: int | None = Field(None, ge=2, description="the model's width; if none, the config's")
    num_layers: int | None = Field(
        None, ge=1, le=4096, description="transformer layers; if none, the config's"
    )
    num_heads: int | None = Field(None, ge=1, description="attention heads; if none, the config's")
    num_kv_heads: int | None = Field(None, ge=1, description="key-value heads; if none, the config's")
    head_dim: int | None = Field(None, ge=2, description="features in one head; if none, the config's")
    mlp_size: int | None = Field(None, ge=1, description="the MLP's inner width; if none, the config's")
    activation: Literal["silu", "relu2", "relu", "gelu", "gelu_pytorch_tanh"] | None = Field(
        None,
        description="the MLP's activation: silu, relu2, relu, gelu or gelu_pytorch_tanh; if none, the config's",
    )
    qk_norm: bool | None = Field(None, description="normalise each head's queries and keys, as Qwen3 does")
    tie_embeddings: bool | None = Field(
        None, description="share the embedding's weights with the output head"
    )

    def shape_given(self) -> list[str]:
        """Return the names of the shape settings that have a value."""
        return [name for name in ShapeSettings.model_fields if getattr(self, name) is not None]

    @field_validator("config")
    @classmethod
    def _resolve_config(cls, value: str | None) -> str | None:
        if value is None or value in NAMED_SIZES or value.lower().endswith(".json"):
            return value
        if value and (path := user_path(value) / "config.json").is_file():
            return str(path)
        raise ValueError(
            f"it is neither a named size nor a config.json. {suggestion(value, NAMED_SIZES)}".rstrip(".")
        )

    @model_validator(mode="after")
    def _check_config_or_depth(self) -> ShapeSettings:
        if self.config and self.depth:
            raise ValueError("config and depth each give a whole shape. Leave one out, or set num_layers.")
        return self


class DistillSettings(Settings):
    """A teacher, whose predictions the model learns besides the data's own tokens."""

    teacher: str | None = Field(
        None, min_length=1, description="a model or run to distil from, with the same tokenizer"
    )
    distill: float = Field(
        0.0, ge=0, le=1, description="the teacher's share of the loss; with a teacher, the default is 0.5"
    )
    distill_steps: int | None = Field(
        None, ge=0, description="steps over which that share falls to 0; if none, it stays"
    )


class PretrainSettings(DistillSettings, FimSettings, ShapeSettings, TrainSettings):
    """Settings of `forge-lab pretrain` and notebook 04."""

    # The data, the tokenizer and the teacher are identified by their content, so their paths may change on resume.
    CHANGEABLE: ClassVar[frozenset[str]] = TrainSettings.CHANGEABLE | {
        "data_dir",
        "mix",
        "tokenizer",
        "teacher",
    }
    WARMUP_SHARE: ClassVar[float] = 0.03

    recipe: Literal["classic", "modern"] = Field(
        "modern",
        description="sets the defaults of the optimizer, rates and schedule: modern (Muon), or classic (AdamW), "
        "which is the default with init or optimizer=adamw",
    )
    objective: Literal["autoregressive", "diffusion"] = Field(
        "autoregressive", description="autoregressive predicts the next token; diffusion fills in masked ones"
    )
    block_size: int | None = Field(
        None,
        ge=0,
        description="diffusion in blocks of this many tokens; 0 is full attention; if none, as in init",
    )
    shifted_logits: bool | None = Field(
        None,
        description="in diffusion, predict each token from the position before it, as a next-token init does",
    )
    init: str | None = Field(
        None,
        min_length=1,
        description="a run, checkpoint or pretrained model to start from; if none, random weights",
    )
    context: int | None = Field(None, ge=2, description="tokens in one example; if none, the config's")
    rope_theta: float | None = Field(
        None, gt=0, description="RoPE's base, which a longer context needs higher; if none, the model's"
    )
    data_dir: Path | None = Field(
        None, description="token shards, in any format that `forge-lab inspect` reads"
    )
    mix: dict[str, PositiveFloat] | None = Field(
        None,
        min_length=1,
        description="instead of data_dir: folders of shards with weights, such as a=0.7,b=0.3",
    )
    tokenizer: str | None = Field(
        None, description="a tokenizer's name or folder, for shards that have no tokenizer"
    )
    synthetic: bool = Field(False, description="train on random ids, to test a machine without data")
    fim_rate: float = Field(0.0, ge=0, le=1, description=FimSettings.model_fields["fim_rate"].description)

    @field_validator("mix", mode="before")
    @classmethod
    def _parse_mix(cls, value: Any) -> Any:
        """Read `a=0.7,b=0.3`, JSON or a dict. A folder's name may hold commas and equals signs."""
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = json.loads(value)
        if isinstance(value, dict):
            pairs = list(value.items())
        elif isinstance(value, str) and value.lower() not in ("none", "null"):
            pair = r"\s*(.+?)\s*=\s*([-+.\deE]+)\s*(?:,|$)"
            if re.sub(pair, "", value).strip():
                raise ValueError("give each folder a weight, as in a=0.7,b=0.3")
            pairs = re.findall(pair, value)
        else:
            return value
        # Absolute, so that the run can be resumed from any directory.
        folders = {str(user_path(str(folder)).resolve()): weight for folder, weight in pairs}
        if len(folders) < len(pairs):
            raise ValueError("it names a folder twice")
        return folders
