"""Next-token models of any architecture, loaded through transformers."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from forge_lab.errors import ForgeError, first_line
from forge_lab.kernels.cross_entropy import IGNORE, summed_cross_entropy
from forge_lab.kernels.switch import autocast_type
from forge_lab.kernels.transformers_calls import uncached_pass, wants_hub_kernels, without_hub_kernels
from forge_lab.models import custom_modules, families, llada
from forge_lab.models.diffusion_families import DIFFUSION_FAMILIES
from forge_lab.models.files import ModelFiles
from forge_lab.models.interface import WrappedModel
from forge_lab.models.logits import target_positions

ROTARY_CONTEXT = 1024  # a model with rotary positions may be tuned up to this, even beyond its own context


class CausalModel(WrappedModel):
    """A transformers or PEFT model, wrapped in the interface that the training loop and decoding use."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self.context = longest_context(network.config)
        # PEFT wraps a table of which some rows train.
        tables: list[Any] = [
            getattr(getattr(layer, "original_module", layer), "weight", None)
            for layer in (network.get_input_embeddings(), self.head)
        ]
        embedding, head = tables
        self.vocab_size = embedding.shape[0]
        self._width: int = embedding.shape[1]
        self._checkpointing, self.balance_weight = False, 0.0
        stored = network.generation_config.eos_token_id
        self.end_ids = [] if stored is None else [stored] if isinstance(stored, int) else [*stored]
        # An embedding is only looked up, unless the head is tied to it.
        self._matmul_weights: int = network.num_parameters() - (0 if head is embedding else embedding.numel())

    @property
    def head(self) -> nn.Module:
        return self.network.get_output_embeddings()

    @property
    def unwrapped(self) -> Any:
        """The transformers model, without PEFT's wrapper."""
        return self.network.get_base_model() if hasattr(self.network, "get_base_model") else self.network

    def forward(
        self,
        input_ids: Tensor,
        targets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        places: Tensor | None = None,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
    ) -> Tensor:
        """Return the logits, those at `places` of the flattened batch alone, or with `targets` their summed loss.

        The loss computes logits only where there is a target, and so none for a prompt. In training mode it adds
        the experts' load-balancing loss, once for each target. Right padding needs no mask in a causal model.
        The logits may be asked for with `positions` and a whole attention mask, `visible` [batch, tokens, keys].
        """
        options: dict[str, Any] = {}
        if visible is not None:  # as a bias, which every kind of attention takes
            weight = next(self.network.get_input_embeddings().parameters())
            dtype = autocast_type(weight) or weight.dtype
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
            options = {"attention_mask": bias[:, None], "position_ids": positions}
        if targets is None:
            return self._pass(input_ids, places, options)[0]
        places, options = target_positions(targets), {}
        if self.training and self.balance_weight:
            # Padding is the run of zeros without a target at a row's end.
            unpadded = ((targets != IGNORE) | (input_ids != 0)).flip(1).cumsum(1).flip(1) > 0
            unpadded[:, 0] = True
            options = {"attention_mask": unpadded.long(), "output_router_logits": True}
        logits, balance = self._pass(input_ids, places, options)
        weights = None if weights is None else weights.flatten()[places]
        loss = summed_cross_entropy(logits, targets.flatten()[places], weights)
        return (
            loss + self.balance_weight * balance * len(places)
            if options and torch.is_tensor(balance)
            else loss
        )

    def _pass(self, input_ids: Tensor, places: Tensor | None, options: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return the network's logits and its load-balancing loss.

        A hook on the head selects `places` inside the network's own pass, so whatever that pass then does to the
        logits, such as scaling or capping them, still happens.
        """
        selected = False

        def select(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            nonlocal selected
            assert places is not None
            selected = True
            return arguments[0].flatten(0, 1).index_select(0, places)[None], *arguments[1:]

        with nullcontext() if places is None else self.head.register_forward_pre_hook(select):
            output = uncached_pass(partial(self.network, **options), input_ids)
        logits = output.logits
        if places is not None:  # some models use the head's weight without calling the head
            logits = logits.flatten(0, 1) if selected else logits.flatten(0, 1)[places]
        return logits, getattr(output, "aux_loss", None)

    def set_balance_weight(self, weight: float | None = None) -> None:
        """Set the weight of a mixture of experts' load-balancing loss in training. None takes the model's own."""
        holders = (self.unwrapped, self.network.config.get_text_config())
        names = ("router_aux_loss_coef", "aux_loss_coef")
        own = next(
            (getattr(holder, name) for holder in holders for name in names if hasattr(holder, name)), None
        )
        self.balance_weight = 0.0 if own is None else own if weight is None else weight

    def _save_network(self, folder: Path) -> None:
        network = self.network
        with quietly():
            try:
                network.generation_config.validate(strict=True)
            except ValueError:  # such as a temperature without sampling, which transformers will not save
                network.generation_config = type(network.generation_config).from_model_config(network.config)
            network.generation_config.eos_token_id = self.end_ids or None
            super()._save_network(folder)

    def set_grad_checkpoint(self, enabled: bool) -> None:
        """Turn the recomputation of activations in the backward pass on or off."""
        if enabled == self._checkpointing:
            return
        network = self.unwrapped
        if not network.supports_gradient_checkpointing:
            raise ForgeError(
                f"{type(network).__name__} cannot recompute its activations. Leave grad_checkpoint off."
            )
        with quietly():
            if enabled:
                network.gradient_checkpointing_enable({"use_reentrant": False})
                network.disable_input_require_grads()  # only the reentrant kind needs that hook
                # Its layers set and reset a context variable, which would keep torch.compile out of them.
                with suppress(AttributeError):  # torch 2.6 lacks this option, and leaves them uncompiled
                    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
            else:
                network.gradient_checkpointing_disable()
        self._checkpointing = enabled

    @property
    def skips_weights(self) -> bool:
        """Whether a pass may leave trained weights unused: those of a vision tower, or of an idle expert."""
        config = self.network.config
        experts = any(".experts." in name and w.requires_grad for name, w in self.network.named_parameters())
        return experts or config.get_text_config() is not config

    def count_trained(self) -> int:
        """Count the weights that require a gradient."""
        return sum(weight.numel() for weight in self.parameters() if weight.requires_grad)

    def flops_per_token(self, context: int) -> int:
        """Estimate a training pass's FLOPs: 4 for each weight, 2 more for each trained one, plus attention."""
        layers, width = self._depth_and_width()
        trained = min(self.count_trained(), self._matmul_weights)
        return 4 * self._matmul_weights + 2 * trained + 12 * layers * width * context

    def activations_per_token(self) -> int:
        """Return a lower bound on the activations that an eager training pass holds for each token."""
        layers, width = self._depth_and_width()
        recomputes = any(getattr(module, "gradient_checkpointing", False) for module in self.modules())
        return layers * width * (1 if recomputes else 9)

    def _depth_and_width(self) -> tuple[int, int]:
        config = self.network.config.get_text_config()
        return getattr(config, "num_hidden_layers", 0), self._width


def read_config(files: ModelFiles, trust_remote_code: bool = False) -> Any:
    """Return transformers' config. Refuses what is not a next-token model, before any weight is fetched."""
    stored = files.stored_config()
    if files.needs_builder:
        raise custom_modules.missing_builder(files.name, stored.get(custom_modules.KEY))
    if stored.get("model_type") in (llada.MODEL_TYPE, *DIFFUSION_FAMILIES):
        raise ForgeError(f"{files.name} is a diffusion model. Give one that predicts the next token.")
    if "bitnet" in str(stored.get("quantization_config")):
        raise ForgeError(f"{files.name} is ternary. Give a dense model, or go on with `forge-lab qat`.")
    if stored.get("model_type") == families.OWN_TYPE:
        raise ForgeError(
            f"{files.name} has an architecture that transformers lacks, and adapters need transformers. "
            "Set full to tune all of its weights."
        )
    if trust_remote_code:
        files.fetch_code()
    with _explain_errors(files, trust_remote_code):
        from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig

        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if masked or config.is_encoder_decoder:
        raise ForgeError(
            f"{files.name} is an encoder, or has one. Give a model that predicts the next token."
        )
    if not trust_remote_code:  # either can name a kernel on the Hub, which would be fetched and run
        config._attn_implementation = config._experts_implementation = None
    return config


def load_network(
    files: ModelFiles,
    device: torch.device,
    dtype: torch.dtype,
    *,
    use_4bit: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """Load a frozen transformers model.

    Args:
        files: The model.
        device: Each weight is read straight to it.
        dtype: Of the weights.
        use_4bit: Hold the linear layers in NF4, and compute in `dtype`.
        trust_remote_code: Run the Python code that comes with the model.
    """
    config = read_config(files, trust_remote_code)
    _ = files.fingerprint  # computing it fetches the weights, and refuses damaged files
    if device.type == "cpu" and not use_4bit:
        _check_fits(files, config, dtype)
    with _explain_errors(files, trust_remote_code):
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        options = {}
        if use_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
            )
        network, report = AutoModelForCausalLM.from_pretrained(
            files.folder,
            config=config,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=trust_remote_code,
            use_kernels=wants_hub_kernels(),
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):  # transformers would draw them at random
        raise ForgeError(f"{files.name} lacks {missing[0]}, which its config asks for. Restore its files.")
    for layer in network.modules():
        # At the first validation bitsandbytes would repack the weights for a kernel that has no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return network.requires_grad_(False)


def _check_fits(files: ModelFiles, config: Any, dtype: torch.dtype) -> None:
    """Refuse a model that exceeds the free main memory: the system would kill the process without a message."""
    needed = files.size * dtype.itemsize / getattr(config.dtype, "itemsize", 4)
    if needed > (free := psutil.virtual_memory().available):
        raise ForgeError(
            f"{files.name} needs {needed / 1e9:,.1f} GB of main memory, and {free / 1e9:,.1f} GB are free. "
            "Tune it with use_4bit, or choose a smaller model."
        )


@contextmanager
def _explain_errors(files: ModelFiles, trusted: bool) -> Iterator[None]:
    """Turn the errors of loading with transformers into a `ForgeError` with a remedy."""
    try:
        with quietly(), without_hub_kernels():
            yield
    except torch.OutOfMemoryError:
        raise ForgeError(
            f"{files.name} does not fit in this GPU's free memory. Free some, tune it with use_4bit, "
            "or choose a smaller model."
        ) from None
    except Exception as error:  # transformers raises many kinds
        if not trusted and "trust_remote_code" in str(error):
            raise ForgeError(
                f"{files.name} needs Python code of its own. Read it, and set trust_remote_code to run it."
            ) from None
        raise ForgeError(
            f"Cannot load {files.name} ({first_line(error)}). Check its files, and that the installed "
            "transformers knows its architecture."
        ) from None


def longest_context(config: Any) -> int:
    """Return the most tokens that a model with this transformers config takes."""
    config = config.get_text_config()
    declared = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not declared or declared < 0:
        return sys.maxsize
    return max(declared, ROTARY_CONTEXT) if getattr(config, "rope_parameters", None) else declared


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the progress bars and advice of transformers and PEFT, which would fill a notebook."""
    _import_bitsandbytes()
    from transformers.utils import logging as hf_logging

    level, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        hf_logging.set_verbosity(level)
        if bars:
            hf_logging.enable_progress_bar()


def _import_bitsandbytes() -> None:
    """Import bitsandbytes with the `kernels` package hidden, or on some CPUs it would run a kernel from the Hub."""
    if "bitsandbytes" in sys.modules:
        return
    modules: dict[str, Any] = sys.modules
    before, cpu_logger = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"], cpu_logger.disabled = None, True
    try:
        with suppress(ImportError):
            import bitsandbytes  # noqa: F401
    finally:
        cpu_logger.disabled = False
        del modules["kernels"]
        if before:
            modules["kernels"] = before
