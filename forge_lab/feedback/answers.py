"""The log-probabilities of answers that share a prompt. DPO and GRPO are both losses on those."""

import logging
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forge_lab.data.examples import IGNORE
from forge_lab.data.feedback import Fork
from forge_lab.decoding.checks import LEAST_TOLERANCE, ROUNDINGS
from forge_lab.decoding.graphs import own_code
from forge_lab.errors import first_line
from forge_lab.kernels.cross_entropy import head_log_probs
from forge_lab.models import Transformer, as_model
from forge_lab.models.causal import CausalModel
from forge_lab.models.interface import config_of
from forge_lab.models.logits import factors_at, logits_of, target_positions
from forge_lab.training import CrossEntropy
from forge_lab.training.loop import Engine

logger = logging.getLogger(__name__)
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")  # as the architectures' configs name it


class AnswerObjective(CrossEntropy):
    """An objective on `Fork`s. Dropout is off, since its noise would pass for a change of the policy.

    Attributes:
        temperature: Divides the logits.
        shares_prompts: Whether a row runs as it is, under a mask. If not, each answer gets a copy of its prompt.
    """

    temperature = 1.0
    shares_prompts = False

    def train(self, mode: bool = True) -> "AnswerObjective":
        super().train(mode)
        for module in self.model.modules():  # these recompute their activations only in training mode
            recomputes = any(map(vars(module).get, ("gradient_checkpointing", "grad_checkpoint")))
            module.training = mode and recomputes
        return self

    def log_probs(self, input_ids: Tensor, targets: Tensor, branches: Tensor) -> Tensor:
        """Return each target's log-probability, and 0 where there is none. All four are [rows, tokens]."""
        if self.shares_prompts:
            return self._log_probs(input_ids, targets, **self._layout(branches))
        # Each answer's row lists places in the flattened batch. The place -1 pads it, and has no target.
        own, rows = branches.cpu(), list[tuple[Tensor, Tensor]]()
        for row, has_target in enumerate(targets.cpu() != IGNORE):
            for branch in own[row, has_target].unique().tolist() or [0]:
                wanted = has_target & (own[row] == branch)
                places = (wanted | (own[row] == 0) | (own[row] == branch)).nonzero()[:, 0]
                places = places[places <= max(wanted.nonzero()[:, 0].tolist(), default=int(places[0]))]
                flat = places + row * own.shape[1]
                rows.append((flat, flat.where(wanted[places], -1)))
        inputs, scored = (pad_sequence([*x], True, -1).to(targets.device) for x in zip(*rows, strict=True))
        found = self._log_probs(
            input_ids.flatten()[inputs], F.pad(targets.flatten(), (0, 1), value=IGNORE)[scored]
        )
        return found.new_zeros(targets.numel() + 1).index_put((scored,), found)[:-1].view_as(targets)

    def cross_entropy(self, input_ids: Tensor, targets: Tensor, branches: Tensor, **_: Tensor) -> Tensor:  # type: ignore[override]
        return -self.log_probs(input_ids, targets, branches).sum()

    def choose_layout(self, engine: Engine, longest: int) -> None:
        """Share prompts if the model then gives its own logits, for a prompt and an answer of `longest` tokens.

        A recurrent model does not, nor one that ignores given positions. A mask would also replace a sliding window.
        """
        model, config = self.model, config_of(self.model)
        windows = [part.get(name) for part in (config, config.get("text_config") or {}) for name in _WINDOWS]
        fits = all(longest <= window for window in windows if isinstance(window, int) and window)
        known = fits and isinstance(model, Transformer | CausalModel) and not own_code(model)
        self.shares_prompts = known and (isinstance(model, Transformer) or self._mask_works(engine))

    def _mask_works(self, engine: Engine) -> bool:
        """Return whether a short answer after a long one gets the logits that it has alone."""
        ids = torch.randint(self.model.vocab_size, (30,), generator=torch.Generator().manual_seed(0)).tolist()
        forks = Fork.of(ids[:3], [ids[3:-3], ids[-3:]]), Fork.of(ids[:3], [ids[-3:]])

        def logits(fork: Fork, masked: bool) -> Tensor:
            ids, branches = (
                torch.tensor(x, device=engine.accelerator.device)[None]
                for x in (fork.input_ids, fork.branches)
            )
            options: dict[str, Any] = self._layout(branches) if masked else {}
            with engine.strategy.recovering(), engine.accelerator.autocast():
                return engine.strategy.call(partial(logits_of, self.model, ids, **options))[0, -3:].float()

        with engine.evaluating():
            expected = logits(forks[1], False)
            try:
                found = logits(forks[0], True)
            except Exception as error:  # each architecture refuses in its own way
                logger.debug("The model takes no mask (%s).", first_line(error))
                return False
        tolerance = max(ROUNDINGS * torch.finfo(engine.accelerator.dtype).eps, LEAST_TOLERANCE)
        return bool((found - expected).norm() <= tolerance * (expected - expected.mean()).norm())

    def _layout(self, branches: Tensor) -> dict[str, Tensor]:
        """Return the mask under which a token sees the prompt and its own answer, and the positions that go with it."""
        keys = branches[:, None, :]
        visible = ((keys == 0) | (keys == branches[:, :, None])).tril()
        last = min(as_model(self.model).context, branches.shape[1]) - 1  # padding may pass the context
        return {"positions": (visible.sum(-1) - 1).clamp(max=last), "visible": visible}

    def _log_probs(self, input_ids: Tensor, targets: Tensor, **options: Any) -> Tensor:
        places = target_positions(targets)
        states, head = factors_at(self.model, input_ids, targets, places, **options)
        wanted = targets.flatten()[places]
        if head is None:
            found = -F.cross_entropy(states.float() / self.temperature, wanted, reduction="none")
        else:
            found = head_log_probs(states / self.temperature, head, wanted)
        return found.new_zeros(targets.numel()).index_copy(0, places, found).view_as(targets)
