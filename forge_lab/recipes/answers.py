"""`forge-lab generate --dataset`: answering every row of a data set, into a file that can be continued and tuned on."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from forge_lab.data.answer_file import AnswerFile
from forge_lab.data.conversations.chat import Layout
from forge_lab.data.prompts import Prompt, read_prompts
from forge_lab.data.text.marks import CUT_OFF
from forge_lab.decoding import generate_batch
from forge_lab.errors import ForgeError
from forge_lab.hardware import processes
from forge_lab.kernels import cpu
from forge_lab.kernels.narrow import stored_values
from forge_lab.models.interface import config_of
from forge_lab.paths import user_path
from forge_lab.recipes.generate import ANSWER_LENGTH, prompt_ids, text_endings
from forge_lab.recipes.llm import LLM
from forge_lab.settings import AnswerSettings, GenerateSettings

logger = logging.getLogger(__name__)
Encode = Callable[[Prompt], tuple[list[int], bool]]
LARGEST_BATCH = {"cpu": 32, "cuda": 128}
BATCHES_A_WINDOW = 4  # a window's prompts are sorted by length, and its answers are written together
CPU_CACHE_BYTES = 2e9
LINE_EVERY_S = 30.0
_ROUNDING_ONLY = {"device", "lookup", "graph", "compile"}  # these may change when a file is continued


@dataclass(frozen=True)
class Answers:
    """A finished file of answers. `reasons` counts its rows by their `finish_reason`."""

    path: Path
    reasons: dict[str, int]

    def __str__(self) -> str:
        remedies = {"gen_length": "reached gen_length", "context": "ran out of context"}
        cut = [f"{self.reasons[name]:,} {remedies[name]}" for name in CUT_OFF if name in self.reasons]
        note = f" Of those, {' and '.join(cut)}: `forge-lab tune` leaves them out." if cut else ""
        return f"{self.path} has {sum(self.reasons.values()):,} answers.{note}"


class _Task(NamedTuple):
    """One answer to write."""

    prompt: Prompt
    row: int
    sample: int


def checked_out(dataset: str | Path, out: str | Path | None) -> Path:
    """Return the path of `out`. Raise what can be known of it and of `dataset` before a model is loaded."""
    if out is None or (path := user_path(out)).suffix != ".jsonl":
        raise ForgeError("The answers are written as JSON Lines. Give out, a file that ends in .jsonl.")
    if path.resolve().is_relative_to(user_path(dataset).resolve()):
        raise ForgeError(f"{out} would be read as a part of {dataset}. Choose an out elsewhere.")
    if next(read_prompts(dataset), None) is None:
        raise ForgeError(f"{dataset} holds no prompt. Give JSON Lines with a field prompt.")
    return path


def answer_dataset(
    llm: LLM,
    dataset: str | Path,
    out: Path,
    settings: GenerateSettings,
    how: AnswerSettings,
    stop: str | Sequence[str] = (),
    *,
    in_memory: bool = False,
) -> Answers:
    """Answer each row of `dataset` into `out`, or continue doing so.

    The rows go in fixed windows, and a window that was interrupted is decoded again whole. Each answer thus has the
    batch of an unbroken run, and its rounding. A model that was given `in_memory` may differ from its files.
    """
    if llm.tokenizer is None:
        raise ForgeError("This model has no tokenizer, and a data set's prompts are text. Save one with it.")
    if processes.world_size() > 1:
        raise ForgeError("A data set is answered in one process. Leave torchrun out.")
    settings, stop = _with_defaults(llm, settings, how), [stop] if isinstance(stop, str) else [*stop]
    encode = partial(_encode, llm, Layout(llm.tokenizer), settings.chat)
    count, digest = _survey(dataset, encode)
    count *= how.samples
    recipe = settings.model_dump(exclude=_ROUNDING_ONLY) | {"samples": how.samples, "stop": stop}
    recipe |= {
        "model": _fingerprint(llm, in_memory)[:16],
        "tokenizer": llm.tokenizer.sha256[:16],
        "dataset": digest[:16],
    }

    def tasks() -> Iterator[_Task]:
        rows = enumerate(read_prompts(dataset))
        return (_Task(prompt, row, sample) for row, prompt in rows for sample in range(how.samples))

    def answered(task: _Task) -> tuple[Prompt, int | None]:
        return task.prompt, task.sample if how.samples > 1 else None

    size = BATCHES_A_WINDOW * (how.batch_size or LARGEST_BATCH[llm.model.device.type])
    work = count * settings.gen_length * sum(weight.numel() for weight in llm.model.parameters())
    with AnswerFile.open(out, recipe, map(answered, tasks())) as file, cpu.only_if_repaid(work):
        if (done := file.reasons.total()) < count:
            kind = "a user's turn" if settings.chat else "text to continue"
            logger.info(
                "%s of %s answers are left. A text prompt is %s.", f"{count - done:,}", f"{count:,}", kind
            )
            start = done - done % size
            left = islice(tasks(), start, None)
            with _progress(start, count) as progress:
                while window := list(islice(left, size)):
                    found = _answer(llm, window, encode, settings, how.batch_size, stop, progress)
                    lines = [(*answered(task), *answer) for task, answer in zip(window, found, strict=True)]
                    file.append(lines[max(done - start, 0) :])
                    start += size
        return Answers(out, dict(file.reasons))


@contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts answers: on a bar in a terminal or a notebook, and elsewhere in a few log lines."""
    logged_at = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, logged_at
        done += count
        bar.update(count)
        if bar.disable and time.monotonic() >= logged_at + LINE_EVERY_S:
            logger.info("Decoded %s of %s answers.", f"{done:,}", f"{total:,}")
            logged_at = time.monotonic()

    with tqdm(total=total, initial=done, unit="answer", disable=None, smoothing=0, miniters=1) as bar:
        yield advance


def _with_defaults(llm: LLM, settings: GenerateSettings, how: AnswerSettings) -> GenerateSettings:
    """Chat with a model that was tuned to, leave it room to finish, and sample if there are several samples."""
    record = (llm.run and llm.run.record()) or {"job": None, "settings": {}}
    tuned = (
        record["job"] == "tune"
        or record["settings"].get("stage") == 2
        or (llm.files and llm.files.is_adapter)
    )
    settings = settings.with_defaults(
        {"chat": bool(tuned or (llm.tokenizer and llm.tokenizer.config.get("chat_template")))}
    )
    if settings.chat and not llm.model.is_diffusion:
        settings = settings.with_defaults({"gen_length": ANSWER_LENGTH})
    if how.samples > 1 and not (settings := settings.with_defaults({"temperature": 1.0})).temperature:
        raise ForgeError(
            "At temperature 0, a prompt's samples would all be equal. Raise it, or leave samples out."
        )
    return settings


def _survey(dataset: str | Path, encode: Encode) -> tuple[int, str]:
    """Count and hash the rows. Each is encoded too, so that a bad one ends the job before any answer is written."""
    count, digest = 0, hashlib.sha256()
    for prompt in read_prompts(dataset):
        encode(prompt)
        digest.update(json.dumps(prompt.row, default=str).encode())
        count += 1
    return count, digest.hexdigest()


def _fingerprint(llm: LLM, in_memory: bool) -> str:
    """Identify the model by its files or, if it is in memory, by a few values of each weight."""
    if llm.files and not in_memory:
        return llm.files.fingerprint
    flat = (stored_values(weight).detach().flatten() for weight in llm.model.parameters())
    return hashlib.sha256(repr([x[:: len(x) // 61 + 1].tolist() for x in flat]).encode()).hexdigest()


def _encode(llm: LLM, layout: Layout, chat: bool, prompt: Prompt) -> tuple[list[int], bool]:
    """Return a prompt's ids, and whether they are a conversation's."""
    try:
        if chat or prompt.text is None:
            return layout.prompt_ids(prompt.turns), True
        return prompt_ids(llm.model, llm.tokenizer, prompt.text), False
    except ForgeError as error:
        raise ForgeError(f"{prompt.place}: {error}") from None


def _answer(
    llm: LLM,
    window: list[_Task],
    encode: Encode,
    settings: GenerateSettings,
    batch_size: int | None,
    stop: list[str],
    progress: Callable[[int], Any],
) -> list[tuple[str, str]]:
    """Return each task's text and finish reason. A prompt that leaves no room gets an empty answer."""
    model, encoded = llm.model, [encode(task.prompt) for task in window]
    answers = [("", "context")] * len(window)
    # With full attention, a diffusion model needs room for all of a `gen_length` that was set.
    whole = model.is_diffusion and not model.config.block_size and "gen_length" in settings.given()
    longest = model.context - (settings.gen_length if whole else 1)
    progress(sum(len(ids) > longest for ids, _ in encoded))
    for chat in (False, True):
        if chosen := [i for i, (ids, kind) in enumerate(encoded) if kind == chat and len(ids) <= longest]:
            prompts = [encoded[i][0] for i in chosen]
            keys = ([settings.seed % 2**64, window[i].row, window[i].sample] for i in chosen)
            found = generate_batch(
                model,
                prompts,
                settings,
                tokenizer=llm.tokenizer,
                stop=stop,
                seeds=[int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]) for key in keys],
                batch_size=batch_size or _batch_size(model, max(map(len, prompts)) + settings.gen_length),
                progress=progress,
                **text_endings(model, llm.tokenizer, chat=chat),
            )
            for i, result in zip(chosen, found, strict=True):
                answers[i] = result.text or "", result.finish_reason
    return answers


def _batch_size(model: Any, length: int) -> int:
    """Return how many rows of `length` tokens to decode at once. It ignores free memory, so a rerun chooses alike."""
    config, weights, room = config_of(model), list(model.parameters()), CPU_CACHE_BYTES
    config = config.get("text_config") or config
    heads = config.get("num_attention_heads") or 1
    width = (
        config.get("hidden_size", config.get("n_embd", 1))
        * (config.get("num_key_value_heads") or heads)
        // heads
    )
    row = 2 * config.get("num_hidden_layers", config.get("n_layer", 1)) * width * min(length, model.context)
    if model.device.type == "cuda":
        held = sum(weight.numel() * weight.element_size() for weight in weights)
        room = (torch.cuda.get_device_properties(model.device).total_memory - held) / 3
    return int(max(min(room // (row * weights[0].element_size()), LARGEST_BATCH[model.device.type]), 1))
