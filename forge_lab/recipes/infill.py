"""Generating with a model that was trained on fill-in-the-middle, and measuring how well it uses the suffix."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from forge_lab import decoding
from forge_lab.data.examples import Examples
from forge_lab.data.fim import FimTransform, Sentinels
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding.checks import inferring
from forge_lab.errors import ForgeError
from forge_lab.models import as_model
from forge_lab.models.logits import logits_of
from forge_lab.recipes.loading import find_model, run_behind
from forge_lab.settings import FimSettings, GenerateSettings


@dataclass(frozen=True)
class MiddleLoss:
    """The mean loss, in nats per token, of the same middles under three kinds of context."""

    with_suffix: float
    with_wrong_suffix: float  # another example's: the same layout, but nothing to learn from
    without_suffix: float  # plain text from left to right
    tokens: int


def fim_settings_of(source: str | Path | None) -> FimSettings:
    """Return the FIM settings that a run, or a checkpoint or an export of one, was trained with.

    For any other model, they give the prefix-suffix-middle order, which published models use.
    """
    run = run_behind(find_model(source).folder) if source else None
    saved = (run.record() or {})["settings"] if run else {}
    if saved.get("fim_rate") == 0:
        raise ForgeError(f"{source} has not learnt to fill holes. Train with a fim_rate above 0.")
    return FimSettings(
        **{"fim_spm_rate": 0} | {k: v for k, v in saved.items() if k in FimSettings.model_fields}
    )


def infill(
    model: nn.Module,
    tokenizer: Tokenizer,
    prefix: str,
    suffix: str,
    settings: GenerateSettings,
    fim: FimSettings | None = None,
) -> decoding.Generation:
    """Generate the text between `prefix` and `suffix`.

    Args:
        model: A model trained with FIM.
        tokenizer: The model's tokenizer.
        prefix: The text before the hole.
        suffix: The text after it.
        settings: The length and sampling.
        fim: How the model was trained. The prompt has the order (PSM or SPM) that it saw most.
    """
    fim = fim or FimSettings()
    sentinels = Sentinels.find(tokenizer, fim.fim_extra_tokens)
    before, after = tokenizer.encode_piece(prefix), tokenizer.encode_piece(suffix)
    prompt = tokenizer.encode_prompt("") + sentinels.arrange(before, [], after, spm=fim.fim_spm_rate >= 0.5)
    ends = {*sentinels, tokenizer.backend.token_to_id(fim.fim_split_sample or "") or sentinels.eod}
    result = decoding.generate(model, prompt, settings, end_ids=ends)
    middle = result.tokens[:-1] if result.finish_reason == "end" else result.tokens
    return replace(result, text=tokenizer.decode_piece(middle))


def middle_loss(
    model: nn.Module,
    tokenizer: Tokenizer,
    examples: Examples,
    fim: FimSettings | None = None,
    count: int = 100,
) -> MiddleLoss:
    """Cut a hole in each example, and measure how much the suffix lowers the loss on the middle.

    Args:
        model: A model trained with FIM.
        tokenizer: The model's tokenizer.
        examples: Windows of plain text, without FIM.
        fim: How the model was trained.
        count: How many examples to use.
    """
    fim = fim or FimSettings()
    transform = FimTransform(tokenizer, fim.replace(fim_rate=1, fim_split_sample=None, fim_no_prefix=None))
    holes = []
    for index in range(min(count, len(examples))):
        ids = examples[index].input_ids
        segments = transform.apply(ids, index, length=len(ids))
        roles = [segment.role for segment in segments]
        parts = {
            segment.role: segment.ids for segment in segments[: roles.index("end") if "end" in roles else 0]
        }
        if parts.keys() >= {"prefix", "middle", "suffix"}:
            holes.append((parts["prefix"], parts["middle"], parts["suffix"]))
    if len(holes) < 2:
        raise ForgeError("There is too little validation text to cut holes in. Convert more text.")

    totals, rng, model = [0.0, 0.0, 0.0], random.Random(0), as_model(model)
    for number, (prefix, middle, suffix) in enumerate(holes):
        wrong = [token for part in holes[number - 1] for token in part][-len(suffix) :]
        spm = rng.random() < fim.fim_spm_rate
        layouts = [transform.sentinels.arrange(prefix, middle, shown, spm) for shown in (suffix, wrong)]
        for variant, layout in enumerate([*layouts, prefix + middle]):
            tokens = torch.tensor(layout, device=model.device)
            with inferring(model):
                logits = logits_of(model, tokens[None, :-1])[0, -len(middle) :].float()
            totals[variant] += F.cross_entropy(logits, tokens[-len(middle) :], reduction="sum").item()
    tokens_judged = sum(len(middle) for _, middle, _ in holes)
    with_suffix, with_wrong_suffix, without_suffix = (total / tokens_judged for total in totals)
    return MiddleLoss(with_suffix, with_wrong_suffix, without_suffix, tokens_judged)
