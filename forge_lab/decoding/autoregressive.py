"""Next-token decoding. `run` makes the passes with any kind of model, and `extend` samples from their logits."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forge_lab.decoding.continuations import Continuation, Generation, PrefixCache
from forge_lab.decoding.graphs import is_observed, replays
from forge_lab.decoding.lookup import Lookup, guess_together
from forge_lab.decoding.passes import Steps
from forge_lab.decoding.sampling import Sampler
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.kernels.transformers_calls import use_equal_strides, without_hub_kernels
from forge_lab.models import LanguageModel, Transformer
from forge_lab.models.causal import quietly
from forge_lab.models.logits import accepts, states_and_head
from forge_lab.settings import GenerateSettings

READ_EVERY = 8  # replayed passes between two reads of their tokens. A read leaves the GPU idle for a moment
READ_EVERY_UNWATCHED = 64  # the same, without end tokens, stop strings, streaming or copying
DROP_AT = 0.25  # the share of a batch's rows that must have ended before they are taken out of it


class Next(NamedTuple):
    """The input of the next pass."""

    ids: Tensor  # [rows, tokens]: each row's newest token, and then any that are guessed
    rejected: Sequence[int] = ()  # for each row of the last pass, how many of its tokens were wrong guesses
    kept: Sequence[int] = ()  # the rows of the last pass that stay in the batch, unless all do


# Maps the logits of a pass, [rows, tokens, vocabulary], to the next input, or to None, which ends the passes.
Choose = Callable[[Tensor], Next | None]


def extend(
    model: LanguageModel,
    rows: Sequence[Continuation],
    settings: GenerateSettings,
    prefix: PrefixCache | None,
    *,
    plain: bool,
) -> list[Generation]:
    """Extend `rows`, the longest prompt first, until each has ended. `prefix` and `plain` need a single row."""
    # transformers gives all rows as many passes, which would take the longer prompts past the context.
    for _, group in groupby(rows, lambda row: isinstance(model, Transformer) or row.limit):
        batch = list(group)
        if count := max(row.limit for row in batch):
            writer = _Writer(model, batch, settings, plain)
            prompts, options = [row.prompt for row in batch], {"plain": plain, "guesses": writer.guesses}
            run(model, prompts, count, writer, settings, prefix=prefix, reuse=True, **options)
            if prefix:
                prefix.tokens += batch[0].tokens[:-1]  # no pass was given the last one
    return [row.result() for row in rows]


class _Writer:
    """A `Choose` that samples each row's tokens, and guesses the next ones.

    A guess is kept up to the first token that differs from the one sampled there, so it changes no token.
    """

    def __init__(
        self, model: LanguageModel, rows: list[Continuation], settings: GenerateSettings, plain: bool
    ) -> None:
        self._rows, self._sampler = rows, Sampler(settings, model.device)
        graphed = not plain and replays(model, settings)
        # A user's code and hooks see the passes of plain decoding, and no others.
        free = not (plain or is_observed(model))
        ours = isinstance(model, Transformer)
        self.guesses = settings.lookup and free and (ours or (len(rows) == 1 and _can_rewind(model)))
        self._drops = free and ours and not graphed  # a graph needs the same shapes
        self._lookups = {row: Lookup(row.prompt) for row in rows} if self.guesses else {}
        copies = any(lookup.guess(0)[0] for lookup in self._lookups.values())  # the prompt's end has a match
        watched = copies or any(row.is_watched for row in rows)
        self._read_every = (READ_EVERY if watched else READ_EVERY_UNWATCHED) if graphed else 1
        self._unread: list[Tensor] = []
        self._guessed: list[list[int]] = []  # each row's guess in the last pass

    def __call__(self, logits: Tensor) -> Next | None:
        rows, unread = self._rows, self._unread
        ids = self._sampler(logits, [(row.seed, len(row.tokens) + len(unread)) for row in rows])
        unread.append(ids)
        left = max(row.limit - len(row.tokens) for row in rows if not row.reason)
        if not self._guessed and len(unread) < min(self._read_every, left):
            return Next(ids.clamp(min=0))  # NOT_FINITE is negative. It is reported when it is read
        rejected = self._read()
        live = [number for number, row in enumerate(rows) if not row.reason]
        if not live:
            return None
        kept = live if self._drops and len(live) <= (1 - DROP_AT) * len(rows) else []
        self._rows = rows = [rows[number] for number in kept] or rows
        lookups = [None if row.reason else self._lookups.get(row) for row in rows]
        room = min(row.limit - len(row.tokens) for row in rows if not row.reason)
        self._guessed = guess_together(lookups, room, ids.device) if self.guesses else []
        if self._guessed:
            self._read_every = min(self._read_every, READ_EVERY)
        elif not (kept or rejected):
            return Next(ids.clamp(min=0))
        guessed = self._guessed or [[]] * len(rows)
        inputs = [[*(row.tokens[-1:] or [0]), *guess] for row, guess in zip(rows, guessed, strict=True)]
        return Next(torch.tensor(inputs, device=ids.device), rejected, kept)

    def _read(self) -> list[int]:
        """Give the rows their new tokens. If the last pass had guesses, return how many of each row's were wrong."""
        rejected, sampled = [], torch.cat(self._unread, dim=1).tolist()
        self._unread.clear()
        for number, (row, tokens) in enumerate(zip(self._rows, sampled, strict=True)):
            known = len(row.tokens)
            if self._guessed:
                guess = self._guessed[number]
                right = next((n for n, token in enumerate(guess) if token != tokens[n]), len(guess))
                row.extend(tokens[: right + 1])
                row.guessed += max(len(row.tokens) - known - 1, 0)
                rejected.append(len(guess) - right)
            else:
                row.extend(tokens)
            if self.guesses:
                self._lookups[row].extend(row.tokens[known:])
        return rejected


def run(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    count: int,
    choose: Choose,
    settings: GenerateSettings,
    *,
    plain: bool = False,
    guesses: bool = False,
    prefix: PrefixCache | None = None,
    reuse: bool = False,
) -> None:
    """Run a pass over the prompts, and then one over each input that `choose` gives, until it returns None.

    Args:
        model: Our transformer or one of transformers' or, with `plain`, any model.
        prompts: Lists of ids. `plain` and `prefix` need a single one.
        count: The most tokens that a row is to get.
        choose: Is called with the logits of each pass. Of the prompts' pass it gets the last position's.
        settings: Whether to replay graphs, and to compile.
        plain: Use no cache, and give each pass the whole text.
        guesses: Whether `choose` may guess. A model of transformers then needs one prompt, and `_can_rewind`.
        prefix: Supplies the keys and values of the prompt's start, and then stores those of this call.
        reuse: Use the graphs of the model's last call, and keep these for the next. A check captures its own.
    """
    with without_cudnn_attention():  # cuDNN would plan anew for every length
        if plain:
            _run_plainly(model, prompts[0], choose)
        elif isinstance(model, Transformer):
            steps = Steps(model, len(prompts), max(map(len, prompts)) + count, settings, reuse=reuse)
            _run_steps(steps, prompts, choose, prefix)
            steps.keep()
        else:
            use_equal_strides()
            with quietly(), without_hub_kernels(), fast_cpu_matmul():
                if guesses:
                    _run_rewinding(model, prompts[0], choose, prefix)
                else:
                    _run_transformers(model, prompts, count, choose, prefix)


def _run_plainly(model: LanguageModel, prompt: list[int], choose: Choose) -> None:
    ids = torch.tensor([prompt], device=model.device)
    while True:
        states, head = states_and_head(model, ids)
        if (chosen := choose(head(states[:, -1])[:, None])) is None:
            return
        ids = torch.cat([ids, chosen.ids], dim=1)


def _run_steps(
    steps: Steps, prompts: Sequence[list[int]], choose: Choose, prefix: PrefixCache | None
) -> None:
    known, stored = prefix.take(steps.model, prompts[0]) if prefix else (0, None)
    with fast_cpu_matmul():  # only the prompts' products are large enough to gain from it
        logits = steps.begin(prompts, known, stored)
    del stored
    while (chosen := choose(logits)) is not None:
        logits = steps.step(*chosen)
    if prefix:
        prefix.put(steps.model, prompts[0], steps.copy_cache(steps.lengths[0]))


def _can_rewind(model: Any) -> bool:
    """Return whether a model of transformers can check a guess in one pass, and then forget the wrong part."""
    from transformers import DynamicCache, GenerationMixin

    network, config = model.unwrapped, model.unwrapped.config.get_text_config()
    adapter = getattr(model.network, "active_peft_config", None)
    return (
        # Otherwise its `generate` does more than pass the cache on.
        type(network).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation
        and not getattr(adapter, "alora_invocation_tokens", None)
        and accepts(network, _cache_argument(model), "position_ids", "logits_to_keep")
        and _can_crop(DynamicCache(config=config))
        # These turn every token of a pass by angles that depend on its last position.
        and not any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    )


def _cache_argument(model: Any) -> str:
    return "cache" if accepts(model.unwrapped, "cache") else "past_key_values"  # transformers renamed it


def _can_crop(cache: Any) -> bool:
    """Return whether a cache can be cut back to a prefix, which a sliding window or a recurrent state cannot."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    return type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)


def _stored_cache(model: Any, prompt: list[int], prefix: PrefixCache | None) -> tuple[int, Any]:
    """Return how many of the prompt's tokens `prefix` holds, and transformers' cache of those alone, if any."""
    known, cache = prefix.take(model, prompt) if prefix else (0, None)
    if cache is not None and (surplus := cache.get_seq_length() - known):
        cache.crop(-surplus)
    return known, cache


def _run_rewinding(model: Any, prompt: list[int], choose: Choose, prefix: PrefixCache | None) -> None:
    """Call a model of transformers on one row, and cut each wrong guess off its cache."""
    from transformers import DynamicCache

    known, cache = _stored_cache(model, prompt, prefix)
    cache = cache if known else DynamicCache(config=model.unwrapped.config.get_text_config())
    options = {_cache_argument(model): cache, "use_cache": True}
    ids, wanted = torch.tensor([prompt[known:]], device=model.device), 1
    while True:
        positions = torch.arange(known, known := known + ids.shape[1], device=model.device)[None]
        output = model.network(input_ids=ids, position_ids=positions, logits_to_keep=wanted, **options)
        if (chosen := choose(output.logits.float())) is None:
            break
        if wrong := sum(chosen.rejected):
            cache.crop(-wrong)
        known -= wrong
        ids, wanted = chosen.ids, chosen.ids.shape[1]
    if prefix:
        prefix.put(model, prompt, cache)


def _run_transformers(
    model: Any, prompts: Sequence[list[int]], count: int, choose: Choose, prefix: PrefixCache | None
) -> None:
    """Run the model's own `generate`, which knows its cache, and force the tokens that `choose` picks."""
    from transformers import GenerationConfig

    width, ended = max(map(len, prompts)), False

    def padded(rows: Sequence[list[int]]) -> Tensor:
        return torch.tensor([[0] * (width - len(ids)) + ids for ids in rows], device=model.device)

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        nonlocal ended
        if ended or (chosen := choose(logits[:, None])) is None:
            ended = True
            return logits
        return torch.full_like(logits, -torch.inf).scatter(-1, chosen.ids, 0.0)

    known, cache = _stored_cache(model, prompts[0], prefix)
    # A model's stored config may ask for sampling or a repetition penalty, which would spoil copied code.
    stored = model.unwrapped.generation_config
    model.unwrapped.generation_config = GenerationConfig(
        max_new_tokens=count, do_sample=False, pad_token_id=0, use_cache=True, return_dict_in_generate=True
    )
    try:
        cache = model.network.generate(
            input_ids=padded(prompts),
            attention_mask=padded([[1] * len(prompt) for prompt in prompts]),
            logits_processor=[force_choice],
            stopping_criteria=[lambda ids, *_, **__: torch.full((len(ids),), ended, device=ids.device)],
            **({"past_key_values": cache} if known else {}),
        ).past_key_values
    finally:
        model.unwrapped.generation_config = stored
    if prefix and _can_crop(cache):
        prefix.put(model, prompts[0], cache)
