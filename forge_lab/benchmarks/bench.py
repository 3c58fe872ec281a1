"""What the benchmark cases share: the device, the sizes, the text and the machine's measured peak rates."""

from __future__ import annotations

import functools
import timeit
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from forge_lab.data.shards import Shards
from forge_lab.data.text.corpus import STDLIB
from forge_lab.hardware.device import inference_dtype
from forge_lab.hardware.speed import copy_rates, matmul_rates
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.models import ModelConfig, named_config
from forge_lab.recipes.convert import convert
from forge_lab.recipes.preset_data import preset_shards
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ConvertSettings


class NotMeasuredError(Exception):
    """Raised when a case, or one implementation in it, cannot be measured on this machine."""


class Size(NamedTuple):
    """The model shapes and batch sizes of one preset."""

    trained: ModelConfig  # its context is the length of a row
    batch: int
    small_batch: int
    race_steps: int
    trainer_steps: int
    watched_seconds: float
    products: tuple[tuple[int, int], ...]  # outputs and inputs
    large: ModelConfig  # decoded and tuned
    tuned_tokens: tuple[int, int]  # rows, and their length
    diffusion: ModelConfig
    prompt: int  # of the diffusion model
    new_tokens: int
    block: int


def _shape(width: int, mlp: int, layers: int, vocabulary: int, **more: Any) -> ModelConfig:
    heads = max(width // 128, 2)
    config = named_config(
        "100M",
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        vocab_size=vocabulary,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
    )
    return replace(config, **more)


SIZES = {
    "gpu": Size(
        trained=named_config("100M"),
        batch=32,
        small_batch=4,
        race_steps=100,
        trainer_steps=16,
        watched_seconds=40,
        products=((11008, 4096), (28672, 8192)),
        large=_shape(4096, 11008, 32, 32_000),
        tuned_tokens=(4, 1024),
        diffusion=_shape(4096, 12288, 32, 126_464, mask_token_id=126_336),
        prompt=1024,
        new_tokens=256,
        block=32,
    ),
    "cpu": Size(
        trained=named_config("tiny"),
        batch=4,
        small_batch=1,
        race_steps=100,
        trainer_steps=16,
        watched_seconds=40,
        products=((2752, 1024), (7168, 2048)),
        large=_shape(768, 2048, 4, 4096),
        tuned_tokens=(2, 256),
        diffusion=_shape(256, 768, 4, 4096, mask_token_id=4095),
        prompt=128,
        new_tokens=32,
        block=16,
    ),
    "smoke": Size(
        trained=_shape(64, 128, 1, 1024, max_position_embeddings=32, tie_word_embeddings=True),
        batch=4,
        small_batch=2,
        race_steps=10,
        trainer_steps=3,
        watched_seconds=1.2,
        products=((96, 64), (192, 128)),
        large=_shape(64, 128, 2, 256),
        tuned_tokens=(2, 16),
        diffusion=_shape(64, 128, 2, 256, mask_token_id=255),
        prompt=16,
        new_tokens=8,
        block=4,
    ),
}


@dataclass(frozen=True)
class Bench:
    """The device and preset of a benchmark run. `quick` makes fewer rounds, and skips compiled peers and the race."""

    workspace: Workspace
    device: torch.device
    quick: bool = False

    @property
    def size(self) -> Size:
        return SIZES[self.workspace.preset]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def full_size(self) -> bool:
        """Whether this is the work that the GPU targets were set for."""
        return self.on_gpu and self.workspace.preset == "gpu"

    @property
    def smoke(self) -> bool:
        return self.workspace.preset == "smoke"

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return inference_dtype(self.device)

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding explains."""
        return 1e-3 if self.dtype == torch.float32 else 0.05

    @functools.cached_property
    def shards(self) -> Shards:
        """Token shards of Python's standard library: real text that needs no network."""
        if self.workspace.preset != "gpu":
            return preset_shards(self.workspace)
        settings = ConvertSettings(vocab_size=self.size.trained.vocab_size, val_fraction=0.05)
        return convert([STDLIB], self.workspace.path / "benchmarks" / "shards", settings)

    @functools.cached_property
    def ceilings(self) -> tuple[float, float]:
        """The FLOP/s of a large matmul and the bytes a second of a large copy, both measured here."""
        flops = 1e12 * max(rate for _, rate in matmul_rates(self.device, self.dtype, self.smoke))
        if not self.on_gpu:  # that was PyTorch's default library, and training may use a faster one
            square = torch.randn(2 * [512 if self.smoke else 2048])
            with fast_cpu_matmul():
                seconds = min(timeit.repeat(lambda: square @ square.T, number=1, repeat=6))
            flops = max(flops, 2 * len(square) ** 3 / seconds)
        return flops, copy_rates(self.device, self.smoke)[-1][1] * 1e9

    def floor(self, *, flops: float = 0, moved: float = 0) -> float:
        """Return the least seconds that `flops` operations and `moved` bytes can take at the measured `ceilings`."""
        return max(flops / self.ceilings[0], moved / self.ceilings[1])

    def on_cpu(self) -> Bench:
        """Return this benchmark run on the CPU, at a size that suits it."""
        if not self.on_gpu:
            return self
        workspace = self.workspace if self.smoke else replace(self.workspace, preset="cpu")
        return Bench(workspace, torch.device("cpu"), self.quick)

    def compiled(self, function: Any) -> Any:
        """Compile a peer, or raise `NotMeasuredError` in a quick run."""
        if self.quick:
            raise NotMeasuredError("quick leaves out torch.compile")
        return torch.compile(function)

    def wait(self) -> None:
        """Wait until the GPU has finished its queued work."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
