"""The two operations that all scores use, for any model: log-likelihoods of tokens, and completions of prompts."""

import math
import sys
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from forge_lab import decoding, selfcheck
from forge_lab.data.conversations.chat import AnswerReader, opens_thinking
from forge_lab.data.examples import IGNORE, Row
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding.checks import block_size_of, inferring, is_standard, matches_plain
from forge_lab.decoding.diffusion import using_block_size
from forge_lab.decoding.graphs import own_code
from forge_lab.decoding.prefixes import Tree
from forge_lab.decoding.sampling import likeliest
from forge_lab.errors import ForgeError
from forge_lab.kernels import cpu
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.models import as_model
from forge_lab.models.logits import logits_at
from forge_lab.settings import EvalSettings, GenerateSettings

USUAL_CONTEXT = 2048  # for a model that declares none, and for shards
MOST_TOKENS = 8192  # in one pass, unless a single row is longer
LOGITS_AT_ONCE = 2**26
CPU_LOGITS_AT_ONCE = 2**22  # a larger tensor costs a page fault for every 4 KB
CHECKED_TOKENS = 128
CUT = "Prompts cut to fit the context"
UNANSWERED = "Answers that are empty, because the model was still thinking (raise gen_length)"


class Likelihood(NamedTuple):
    """The summed log-probability of a row's labels, and whether each label is the model's likeliest token."""

    log_prob: float
    greedy: bool


class _Query(NamedTuple):
    """One model input, and the labels of one row that are scored from its logits."""

    row: int
    ids: np.ndarray  # the model's input
    clean: np.ndarray  # for a block diffusion model, the same without masks
    positions: np.ndarray  # whose logits predict `targets`
    targets: np.ndarray
    weights: np.ndarray  # of each target in the row's log-probability
    decides_greedy: bool


def continuation_row(context: Sequence[int], continuation: Sequence[int]) -> Row:
    """Return a row of `context` followed by `continuation`, in which only the ids of `continuation` are scored."""
    ids = np.array([*context, *continuation], np.int64)
    return Row(ids, np.where(np.arange(len(ids)) < len(context), IGNORE, ids))


def progress_bar(description: str, total: int, *, shown: bool = True) -> Any:
    """Return a progress bar that appears in a terminal or a notebook after two seconds."""
    return tqdm(desc=description, total=total, delay=2, disable=None if shown else True)


class Scorer:
    """A model of any kind, with its tokenizer and the settings of its evaluation.

    Attributes:
        context: The most tokens that the model is given at once.
        bound: Whether it is a diffusion model, whose log-probabilities are estimates of a lower bound.
        notes: What a reader of the scores should know, with how often it happened.
    """

    def __init__(
        self, model: nn.Module, tokenizer: Tokenizer | None, settings: EvalSettings | None = None
    ) -> None:
        self.model: Any = as_model(model)
        self.tokenizer, self.settings = tokenizer, settings or EvalSettings()
        self.notes: Counter[str] = Counter()
        self.vocab_size: int = self.model.vocab_size
        self.bound: bool = self.model.is_diffusion
        self.context = min(self.settings.context or _declared_context(self.model), self.model.context)
        if self.settings.block_size and not self.bound:
            raise ForgeError(
                "block_size is for diffusion models, and this one is autoregressive. Leave it out."
            )
        self._given_block_size = self.settings.block_size if self.bound else None
        with using_block_size(self.model, self._given_block_size):
            self.block_size = block_size_of(self.model)
        self._longest_tried, self._batches_are_exact = 0, True

    def text_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, or raise if the model has none."""
        if self.tokenizer is None:
            raise ForgeError("This model has no tokenizer, so it can be scored only on its own shards.")
        return self.tokenizer

    @property
    def longest_row(self) -> int:
        """The most tokens in a row. A next-token model does not read the last, so it takes one over its context."""
        return self.context + (not self.bound)

    def likelihoods(self, rows: Sequence[Row], *, progress: bool = False) -> list[Likelihood]:
        """Score the labels of each row, given the tokens before them. A row's first token is never scored.

        A row that is too long loses context at its start. Rows with the same input share a pass, as the
        one-token choices of a question do. Our next-token transformer also computes a shared start only once.
        """
        rows = [self._fit_to_context(row) for row in rows]
        self.notes["Likelihoods computed without cfg_scale, which only guides generation"] += (
            len(rows) if self.settings.cfg_scale else 0
        )
        log_probs, greedy, seen = [0.0] * len(rows), [True] * len(rows), set[int]()
        with (
            progress_bar("Scoring", len(rows), shown=progress) as bar,
            inferring(self.model),
            using_block_size(self.model, self._given_block_size),
            fast_cpu_matmul(),
            cpu.fusing(is_standard(self.model)),
            without_cudnn_attention(),
            _explaining_memory(),
        ):
            if selfcheck.is_checked(self.model.device):
                self._check_path()
            for batch, logits in self._passes(rows):
                for query, scores, hits in self._score(batch, logits):
                    log_probs[query.row] += float(scores @ query.weights)
                    greedy[query.row] &= bool(hits.all()) or not query.decides_greedy
                    seen.add(query.row)
                bar.update(len(seen) - bar.n)
        if any(map(math.isnan, log_probs)):
            raise ForgeError("The model's logits are not finite. Use another checkpoint.")
        return list(map(Likelihood, log_probs, greedy))

    def prompt_room(self, gen_length: int) -> int:
        """Return the most tokens in a prompt: the context minus `gen_length`, but at least half of the context."""
        return max(self.context - gen_length, self.context // 2)

    def complete(
        self,
        prompts: Sequence[Sequence[int]],
        stop: Sequence[str] = (),
        end_ids: Collection[int] = (),
        reader: AnswerReader | None = None,
        **draw: Any,
    ) -> list[decoding.Generation]:
        """Continue each prompt, each with its own seed. A prompt that is too long loses its start.

        A result's `text` is the answer without the thinking before it, and only the answer can hold a stop string.

        Args:
            prompts: Lists of ids.
            stop: Strings that end a continuation.
            end_ids: Tokens that end it, besides the model's own.
            reader: Finds the answer, if the prompts are in a chat template.
            **draw: The task's `gen_length`, `temperature` or `top_p`. The user's settings override them, except
                for a `gen_length` of 0, with which a diffusion model only fills the masks in its prompts.
        """
        tokenizer, given = self.text_tokenizer(), self.settings.given()
        chosen = {name: value for name, value in given.items() if name in GenerateSettings.model_fields}
        settings = GenerateSettings(gen_length=self.settings.gen_length).replace(**draw | chosen)
        room = self.prompt_room(settings.gen_length)
        if draw.get("gen_length") == 0:
            settings, room = settings.replace(gen_length=0), self.context
        self.notes[CUT] += sum(len(ids) > room for ids in prompts)
        prompts = [ids[-room:] or [tokenizer.eos_id] for ids in prompts]
        if self.bound or self.settings.context:  # otherwise decoding stops each row at the context's end
            settings = settings.replace(gen_length=min(settings.gen_length, self.context - room))
        seeds, results = _seeds(settings.seed, prompts), {}
        readers = [
            replace(reader or AnswerReader(), opened=opens_thinking(tokenizer.decode(ids))) for ids in prompts
        ]
        with progress_bar("Generating", len(prompts)) as bar:
            for read in dict.fromkeys(readers):
                chosen_rows = [number for number, own in enumerate(readers) if own == read]
                generated = decoding.generate_batch(
                    self.model,
                    [prompts[number] for number in chosen_rows],
                    settings,
                    end_ids={*self.model.end_ids, tokenizer.eos_id, *end_ids},
                    tokenizer=tokenizer,
                    stop=stop,
                    seeds=[seeds[number] for number in chosen_rows],
                    batch_size=self.settings.batch_size,
                    progress=bar.update,
                    read=read,
                )
                for number, result in zip(chosen_rows, generated, strict=True):
                    results[number] = result
                    self.notes[UNANSWERED] += read.still_thinks(tokenizer.decode(result.tokens))
        return [results[number] for number in range(len(prompts))]

    def _most_rows(self, lengths: list[int]) -> int:
        """Return `batch_size`, or 1 if a batch of rows of these lengths would change a row's logits."""
        if self.settings.batch_size == 1 or is_standard(self.model):
            return self.settings.batch_size
        longest = min(max(lengths, default=0) - (not self.bound), MOST_TOKENS // 2)  # longer rows run alone
        if longest > self._longest_tried and self._batches_are_exact:
            self._longest_tried = longest
            self._batches_are_exact = matches_plain(self.model, self._last_logits, longest)
        return self.settings.batch_size if self._batches_are_exact else 1

    def _last_logits(self, rows: Sequence[Sequence[int]], count: int) -> Tensor:
        """Return the logits of each row's last `count` positions from one batch: [rows, count, vocabulary]."""
        arrays = [(np.array(row), np.arange(len(row) - count, len(row))) for row in rows]
        batch = [[_Query(0, ids, ids, last, ids, ids, False)] for ids, last in arrays]
        return next(self._logits(batch, count * len(rows))).unflatten(0, (len(rows), count))

    def _fit_to_context(self, row: Row) -> Row:
        """Check a row's ids, and cut unscored tokens from its start until it fits in the context."""
        ids, labels = (np.asarray(part, np.int64) for part in (row.input_ids, row.labels_or_ids()))
        if len(ids) and (largest := max(ids.max(), labels.max())) >= self.vocab_size:
            raise ForgeError(
                f"The data holds the id {largest:,}, and the model has only {self.vocab_size:,}. "
                "Convert the text with the model's tokenizer."
            )
        if (excess := len(ids) - self.longest_row) <= 0:
            return Row(ids, labels)
        if (labels[1 : excess + 1] != IGNORE).any():
            raise ForgeError(
                f"An answer of {(labels[1:] != IGNORE).sum():,} tokens does not fit in the context of "
                f"{self.context:,}. Choose another task, or a model with a longer context."
            )
        self.notes[CUT] += 1
        return Row(ids[excess:], labels[excess:])

    def _queries(self, index: int, row: Row) -> Iterator[_Query]:
        """Yield a row's queries: one for a next-token model, and one for each masking for a diffusion model."""
        ids, labels = row.input_ids, row.labels_or_ids()
        scored = 1 + np.flatnonzero(labels[1:] != IGNORE)
        if not len(scored):
            return
        if not self.bound:
            yield _Query(index, ids[:-1], ids[:0], scored - 1, labels[scored], np.ones(len(scored)), True)
            return
        config = self.model.config
        if self.block_size:  # a short last block would tell the model where the text ends
            missing = min(-len(ids) % self.block_size, self.context - len(ids))
            ids = np.pad(ids, (0, missing), constant_values=config.mask_token_id)
        clean = ids if self.block_size else ids[:0]
        for number, (masked, weights) in enumerate(self._maskings(ids, scored)):
            noisy = ids.copy()
            noisy[masked] = config.mask_token_id
            positions = masked - 1 if config.shifted_logits else masked
            yield _Query(index, noisy, clean, positions, labels[masked], weights, number == 0)

    def _maskings(self, ids: np.ndarray, scored: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions to mask and their weights, whose weighted log-probabilities add up to LLaDA's bound.

        A draw masks k of a block's L scored tokens, which then weigh L / k. The draws spread k evenly over 1
        to L. The first masking hides everything and weighs nothing: it only decides `greedy`.
        """
        yield scored, np.zeros(len(scored))
        blocks = np.split(scored, 1 + np.flatnonzero(np.diff(scored // (self.block_size or len(ids)))))
        draws = self.settings.draws if len(blocks) < len(scored) else 1  # a single token needs no sampling
        # Seeded by the row, so that its score depends neither on the batch nor on the other rows.
        generator = np.random.default_rng([self.settings.seed, zlib.crc32(ids.tobytes())])
        offsets = generator.random(len(blocks))
        for draw in range(draws):
            masked, weights = [], []
            for block, offset in zip(blocks, offsets, strict=True):
                count = min(1 + int((draw + offset) / draws * len(block)), len(block))
                masked.append(generator.choice(block, count, replace=False))
                weights.append(np.full(count, len(block) / count / draws))
            yield np.concatenate(masked), np.concatenate(weights)

    def _passes(self, rows: Sequence[Row]) -> Iterator[tuple[list[list[_Query]], Iterator[Tensor]]]:
        """Yield the queries of each forward pass, grouped by input, and their logits in pieces."""
        order = sorted(range(len(rows)), key=lambda i: (-len(rows[i][0]), rows[i][0].tobytes()))
        queries = (query for index in order for query in self._queries(index, rows[index]))
        inputs = (list(same) for _, same in groupby(queries, lambda q: q.ids.tobytes() + q.clean.tobytes()))
        on_cpu = self.model.device.type == "cpu"
        size = max((CPU_LOGITS_AT_ONCE if on_cpu else LOGITS_AT_ONCE) // self.vocab_size, 32)
        if is_standard(self.model) and not self.bound:
            groups = list(inputs)
            wanted = [np.concatenate([query.positions for query in same]) for same in groups]
            tree = Tree([same[0].ids for same in groups], wanted)
            if tree.suits(self.model):
                for branches, states, head, _ in tree.passes(self.model):
                    places = torch.from_numpy(np.concatenate([branch.places for branch in branches]))
                    logits = map(head, states[places.to(states.device)].split(size))
                    yield [groups[branch.row] for branch in branches], logits
                return
            inputs = (same for same in groups)
        most = self._most_rows([len(row.input_ids) for row in rows])
        for first in inputs:
            batch = [first, *islice(inputs, min(most, max(MOST_TOKENS // len(first[0].ids), 1)) - 1)]
            yield batch, self._logits(batch, size)

    def _score(
        self, batch: list[list[_Query]], pieces: Iterator[Tensor]
    ) -> list[tuple[_Query, np.ndarray, np.ndarray]]:
        """Return each query of a pass, its targets' log-probabilities, and whether each is the argmax."""
        queries = [query for same in batch for query in same]
        targets = torch.from_numpy(np.concatenate([query.targets for query in queries])).to(self.model.device)
        scores, hits = [], []
        for logits in pieces:
            wanted, targets = targets[: len(logits)], targets[len(logits) :]
            scores.append(logits.float().log_softmax(-1).gather(1, wanted[:, None])[:, 0])
            hits.append(likeliest(logits)[1] == wanted)
        ends = np.cumsum([len(query.targets) for query in queries])[:-1]
        per_query = (np.split(torch.cat(parts).cpu().numpy(), ends) for parts in (scores, hits))
        return list(zip(queries, *per_query, strict=True))

    def _logits(self, batch: list[list[_Query]], size: int) -> Iterator[Tensor]:
        """Yield the logits at the queries' positions, `size` at a time. The first input is the longest."""
        width = len(batch[0][0].ids)

        def padded(rows: list[np.ndarray]) -> Tensor:
            stacked = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
            return torch.from_numpy(stacked).to(self.model.device)

        flat = np.concatenate([n * width + q.positions for n, same in enumerate(batch) for q in same])
        inputs, options = [same[0] for same in batch], {}
        if self.bound and len(inputs[-1].ids) < width:  # a causal model never sees the padding on its right
            options["visible"] = padded([np.ones(len(query.ids), bool) for query in inputs])
        if self.block_size:
            options["clean_ids"] = padded([query.clean for query in inputs])
        ids, places = padded([query.ids for query in inputs]), torch.from_numpy(flat).to(self.model.device)
        try:
            return logits_at(self.model, ids, places, size, **options)
        except TypeError as error:
            if "clean_ids" not in str(error):
                raise
            raise ForgeError(
                f"A block model is scored with clean_ids ({error}). Have forward pass on its keyword arguments."
            ) from None

    def _check_path(self) -> None:
        """On a GPU, compare the logits of two random rows of different lengths with fp32's."""
        length = min(CHECKED_TOKENS, self.context)
        batched = self._most_rows([length]) > 1 if own_code(self.model) else self.settings.batch_size > 1

        def logits(seed: int, *_: object) -> dict[str, Tensor]:
            ids = np.random.default_rng(seed).integers(self.vocab_size, size=length)
            rows = [ids, ids[length // 2 :]] if batched else [ids]
            batch = [[_Query(0, row, row, np.arange(len(row)), row, row, False)] for row in rows]
            return selfcheck.logit_results(next(self._logits(batch, 2 * length)))

        def trials() -> list[selfcheck.Trial]:
            return [selfcheck.Trial(partial(logits, seed), partial(logits, seed)) for seed in range(2)]

        selfcheck.check("scoring", self.model, (self.block_size, length, batched), trials)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ForgeError("Scoring does not fit in this GPU's memory. Lower context or batch_size.") from None


def _declared_context(model: Any) -> int:
    """Return the context that a model was made for. Rotary positions may go on past it, if a user asks for that."""
    config = model.unwrapped.config.get_text_config() if hasattr(model, "unwrapped") else None
    declared = max(getattr(config, "max_position_embeddings", None) or 0, 0) or model.context
    return USUAL_CONTEXT if declared == sys.maxsize else declared


def _seeds(seed: int, prompts: Sequence[Sequence[int]]) -> list[int]:
    """Return a seed for each prompt. It depends on no other prompt, but differs for each repeat of the same one."""
    seen, seeds = Counter[int](), []
    for ids in prompts:
        seen[key := zlib.crc32(np.array(ids, np.int64).tobytes())] += 1
        seeds.append(int(np.random.default_rng([seed, key, seen[key]]).integers(2**63)))
    return seeds
