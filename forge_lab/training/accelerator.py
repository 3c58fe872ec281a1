"""What makes a step fast: the device and precision, compiled layers and merged micro-batches, and their fallbacks."""

from __future__ import annotations

import functools
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._functorch import config as autograd_config
from torch.nn.modules.batchnorm import _BatchNorm

from forge_lab import hardware
from forge_lab.errors import ForgeError, first_line
from forge_lab.hardware.device import keep_compiler_cache
from forge_lab.hardware.processes import Group, world_size
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.kernels.cpu_training import fused_loops
from forge_lab.kernels.cross_entropy import compiling_chunks
from forge_lab.models.custom_code import has_foreign_code
from forge_lab.settings import TrainSettings
from forge_lab.training import memory
from forge_lab.training.objectives import CrossEntropy, has_custom_loss

logger = logging.getLogger(__name__)
T = TypeVar("T")
RECOMPILE_LIMIT = 64  # per layer class and process. A notebook soon exceeds PyTorch's default of 8
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Accelerator:
    """The device, the autocast `dtype`, and whether to compile. Weights and optimizer state stay in fp32."""

    device: torch.device
    dtype: torch.dtype
    compile: bool

    @classmethod
    def choose(cls, settings: TrainSettings) -> Accelerator:
        """Return what the settings ask for, or warn and fall back if the device lacks it. A CPU uses fp32."""
        device = hardware.pick_device(settings.device)
        if device.type == "cpu":
            return cls(device, torch.float32, bool(settings.compile))
        dtype = _DTYPES[settings.dtype]
        if dtype == torch.bfloat16 and not hardware.supports_bf16(device):
            logger.warning("This GPU has no bf16, so training uses fp16 with loss scaling.")
            dtype = torch.float16
        # The check against fp32 finds a compiler that fails, but an older FSDP cannot go on after that.
        must_know = settings.compile is None and settings.parallel == "fsdp" and world_size() > 1
        if must_know and not hardware.triton_works(device):
            logger.warning("Triton does not work here, so training is not compiled. See `forge-lab doctor`.")
            return cls(device, dtype, False)
        return cls(device, dtype, settings.compile is not False)

    def __str__(self) -> str:
        dtype = next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)
        return f"{self.device.type}, {dtype}" + (", compiled" if self.compile else "")

    def autocast(self) -> torch.autocast:
        """Return the context for a forward pass. In fp32 it does nothing."""
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)

    @contextmanager
    def cpu_kernels(self) -> Iterator[None]:
        """Use a CPU's faster matmuls, attention and RoPE. Unlike `autocast`, keep the backward pass inside it."""
        on_cpu = self.device.type == "cpu"
        with (
            fast_cpu_matmul() if on_cpu else nullcontext(),
            fused_loops() if on_cpu and not self.compile else nullcontext(),
        ):
            yield


class FastPath:
    """Compiles an objective's layers and merges its small micro-batches, and does without either if it fails.

    Attributes:
        compiled: None if the layers are not compiled.
        lengths_vary: Whether the steps so far have had rows of different lengths.
    """

    def __init__(
        self, objective: CrossEntropy, settings: TrainSettings, accelerator: Accelerator, group: Group
    ) -> None:
        self._objective, self._settings, self._device, self._group = (
            objective,
            settings,
            accelerator.device,
            group,
        )
        self.compiled = CompiledLayers(objective, accelerator.device) if accelerator.compile else None
        self.lengths_vary = False
        self._lengths: set[int] = set()
        # Small micro-batches are merged into one pass if the GPU has room. Not if the result may depend on the
        # split, nor with several ranks, where one rank could not retry after running out of memory.
        self._may_merge = accelerator.compile and group.size == 1 and not _may_mix_rows(objective)
        self._merged_sizes: dict[int, int] = {}  # the rows in a merged pass, by sequence length

    @contextmanager
    def active(self, lengths_vary: bool, *, compiled: bool = True, dropout: bool = True) -> Iterator[None]:
        """Choose the attention back end for these lengths, and run the layers compiled if they can be."""
        with (
            without_cudnn_attention() if lengths_vary else nullcontext(),
            self.compiled.active(lengths_vary, dropout=dropout)
            if self.compiled and compiled
            else nullcontext(),
        ):
            yield

    def run(self, accumulate: Callable[[int], T], width: int, lengths: Sequence[int]) -> T:
        """Call `accumulate` with the rows that a pass may have. If merging or compiling fails, call it again.

        The batch is `width` tokens wide. `lengths` are those of its rows, if they differ.
        """
        self._lengths.update(lengths or [width])
        self.lengths_vary, size = len(self._lengths) > 1, self._settings.batch_size
        while True:
            merging = self._may_merge and not lengths  # rows of uneven length would need more padding
            rows = self._merged_size(width) if merging else size
            try:
                return accumulate(rows)
            except Exception as error:
                if memory.is_out_of_memory(error) and rows > size:
                    logger.warning("%d rows do not fit in one pass, so passes have batch_size rows.", rows)
                    self._may_merge = False
                elif memory.is_out_of_memory(error) or not (self.compiled and _raised_by_compiler(error)):
                    raise
                elif self._group.size > 1:  # the other ranks are part of the way through this step
                    raise ForgeError(
                        f"torch.compile failed ({first_line(error)}). Set compile to false."
                    ) from None
                else:
                    logger.warning(
                        "torch.compile failed (%s), so training goes on uncompiled.", first_line(error)
                    )
                    self.compiled = None
            memory.release_memory()  # outside `except`, whose traceback keeps the activations alive

    def _merged_size(self, context: int) -> int:
        if context not in self._merged_sizes:
            rows = memory.merged_batch_size(self._objective, self._settings, context, self._device)
            if rows > self._settings.batch_size and not self._merged_sizes:
                logger.info("The GPU has room, so micro-batches run together, %d rows at a time.", rows)
            self._merged_sizes[context] = rows
        return self._merged_sizes[context]


def _may_mix_rows(objective: CrossEntropy) -> bool:
    """Return whether one row's loss may depend on the other rows of its pass, as with any code of the user's."""
    return (
        has_custom_loss(objective)
        or has_foreign_code(objective)
        or any(isinstance(module, _BatchNorm) for module in objective.modules())
    )


def _raised_by_compiler(error: Exception) -> bool:
    """Return whether compiling failed. torch 2.6 does not wrap an error from compiling the backward pass."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return (
        isinstance(error, torch._dynamo.exc.TorchDynamoException) or "torch._inductor.compile_fx" in modules
    )


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost `ModuleList`s: the units that are compiled, and that FSDP gathers."""
    for child in module.children():
        is_container = isinstance(child, (nn.ModuleList, nn.ModuleDict))
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from layers_of(child)


class CompiledLayers:
    """`torch.compile` for each layer of an objective, and for the chunks of its loss.

    The layers share their code, so one compile serves them all, and takes a fraction of the time of compiling
    the full model. It also runs faster: in one graph, RoPE's sines are computed again for every element.
    """

    def __init__(self, objective: CrossEntropy, device: torch.device) -> None:
        keep_compiler_cache()
        self._device = device
        unlayered = [] if list(layers_of(objective.model)) else [objective.model]
        self._layers = {
            layer: any(weight.requires_grad for weight in layer.parameters())
            for layer in (*unlayered, *layers_of(objective))
        }
        self._dropouts = [module for module in objective.modules() if type(module) is nn.Dropout and module.p]
        self._compile = functools.cache(torch.compile)
        self._untraceable: set[type] = set()
        self.on_compile: Callable[[], None] = lambda: None

    @contextmanager
    def active(self, any_length: bool, *, dropout: bool = True) -> Iterator[None]:
        """Run the layers compiled inside this block only, so that the model is unchanged outside it.

        Args:
            any_length: Compile for rows of every length at once, and not for this step's shape alone.
            dropout: If false, `nn.Dropout` drops nothing. The same compiled code runs.
        """
        callbacks = torch._dynamo.callback_handler
        with ExitStack() as stack:
            # DDP overlaps its all-reduce between layers anyway, so it need not cut their graphs at its buckets.
            stack.enter_context(
                torch._dynamo.config.patch(cache_size_limit=RECOMPILE_LIMIT, optimize_ddp=False)
            )
            if any_length:  # without these, floats become symbols and equal sizes share one
                stack.enter_context(torch._dynamo.config.patch(specialize_float=True))
                stack.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
            # Otherwise, on a GPU, dropout that a compiled checkpoint recomputes gets generators of its own, which
            # are seeded once. A resumed run would draw other masks.
            if hasattr(autograd_config, "graphsafe_rng_functionalization"):
                stack.enter_context(autograd_config.patch(graphsafe_rng_functionalization=False))
            stack.enter_context(_switched(self._dropouts, dropout, self._device))
            stack.enter_context(compiling_chunks(self._compile))
            callbacks.register_start_callback(self._on_compile_start)
            stack.callback(callbacks.remove_start_callback, self._on_compile_start)
            for layer, trains in self._layers.items():
                compiled = self._compiled_forward(layer, any_length)
                stack.enter_context(
                    replace_forward(layer, _with_input_gradient(compiled) if trains else compiled)
                )
            yield

    def _compiled_forward(self, layer: nn.Module, any_length: bool) -> Callable[..., Any]:
        """Compile a layer. One from transformers becomes one graph, or stays as it is.

        Where torch cannot trace such a layer whole, it compiles each of transformers' many wrappers apart, and
        again and again.
        """
        forward, kind = layer.forward, type(layer)
        if not any(base.__module__.startswith("transformers.") for base in kind.__mro__):
            return self._compile(forward, dynamic=any_length)
        compiled = self._compile(forward, dynamic=any_length, fullgraph=True)

        def call(*args: Any, **kwargs: Any) -> Any:
            if kind not in self._untraceable:
                try:
                    return compiled(*args, **kwargs)
                except _tracing_errors() as error:  # raised while tracing, so nothing has run
                    self._untraceable.add(kind)
                    logger.info(
                        "%s runs uncompiled: torch %s cannot trace it.", kind.__name__, torch.__version__
                    )
                    logger.debug("The tracer's reason: %s.", first_line(error))
            return forward(*args, **kwargs)

        return call

    def _on_compile_start(self, *_: object) -> None:
        self.on_compile()


class _SwitchedDropout(nn.Dropout):
    """Dropout that a tensor turns off. A change of `p` or `training` would compile the layer again."""

    dropping: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(self.dropping, F.dropout(x, self.p), x) if self.training else x


@contextmanager
def _switched(dropouts: list[nn.Dropout], dropping: bool, device: torch.device) -> Iterator[None]:
    """Make these modules `_SwitchedDropout`s for a while."""
    switch = torch.full((), dropping, device=device)
    for module in dropouts:
        module.__class__, module.dropping = _SwitchedDropout, switch
    try:
        yield
    finally:
        for module in dropouts:
            module.__class__ = nn.Dropout
            del module.dropping


@contextmanager
def replace_forward(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace a layer's `forward` for a while. Its hooks, such as FSDP's, stay outside the compiled code."""
    own = layer.__dict__.get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if own is not None:
            layer.forward = own


def _with_input_gradient(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a layer's `forward` so that its input always requires a gradient.

    After a frozen embedding, as in LoRA, the first layer's input needs no gradient while the others' inputs do.
    That difference would cost a second compile.
    """

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if (
            isinstance(x, Tensor)
            and x.is_floating_point()
            and not x.requires_grad
            and torch.is_grad_enabled()
        ):
            args = (x.detach().requires_grad_().clone(), *args[1:])
        return forward(*args, **kwargs)

    return call


def _tracing_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc  # it takes longer to import than torch does

    return exc.Unsupported, exc.UserError, exc.InternalTorchDynamoError, exc.FailOnRecompileLimitHit
