"""A corpus's documents to rows of ids, on all cores."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from typing import Any

import numpy as np

from forge_lab.data.chat import HeadingFormat, TemplateFormat
from forge_lab.data.formats.token_file import Row
from forge_lab.data.text.documents import Document
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.data.words import WordCache
from forge_lab.errors import ForgeError
from forge_lab.settings import ConvertSettings

BATCH = 500_000  # characters handed to a worker at once
MOST_WORKERS = 32  # one process reads and writes for all of them


class Encoder:
    def __init__(self, tokenizer: Tokenizer, settings: ConvertSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._separator = settings.split_sample
        self._separator_id = tokenizer.backend.token_to_id(self._separator or "")
        if self._separator and self._separator_id is None:
            raise ForgeError(
                f"split_sample {self._separator} is not a token of this tokenizer. A trained BPE has <|file_sep|>."
            )
        self._words = WordCache(tokenizer)

    def rows(self, documents: Iterable[Document]) -> Iterator[Row]:
        """In order. Processes do the work, not threads: the word cache and chat templates run in Python."""
        pending = batches(documents, BATCH)
        if first := next(pending, None):  # here, so that the workers inherit whatever it had to load
            yield from self.encode(first)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers, running = min(cores, MOST_WORKERS), deque[Future[list[Row]]]()
        # Forked, so that a notebook or a script needs no __main__ guard. The workers never touch a GPU.
        pool = ProcessPoolExecutor(
            workers, multiprocessing.get_context("fork"), _begin_worker, (self, os.getpid())
        )
        try:
            for batch in pending:
                running.append(pool.submit(_encode_in_worker, batch))
                if len(running) > 2 * workers:
                    yield from running.popleft().result()
            for future in running:
                yield from future.result()
        except BrokenProcessPool:
            raise ForgeError(
                "A tokenising process died, most often for lack of memory. Run it again to continue."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)

    def encode(self, batch: list[Any]) -> list[Row]:
        if not isinstance(batch[0], str):
            return self._chat.encode_batch(batch)
        split = [text.split(self._separator) if self._separator else [text] for text in batch]
        encoded = iter(self._words.encode_batch([part for parts in split for part in parts]))
        rows = []
        for parts in split:
            ends: list[Any] = [*[self._separator_id] * (len(parts) - 1), self._tokenizer.eos_id]
            rows.append(
                Row(np.concatenate([ids for end in ends for ids in (next(encoded), [end])], dtype=np.intc))
            )
        return rows

    @cached_property
    def _chat(self) -> HeadingFormat | TemplateFormat:
        templated = self._settings.chat_template and self._tokenizer.config.get("chat_template")
        return (TemplateFormat if templated else HeadingFormat)(self._tokenizer)


_worker_encoder: Encoder


def _begin_worker(encoder: Encoder, parent: int) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's threads did not come along
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_in_worker(batch: list[Document]) -> list[Row]:
    return _worker_encoder.encode(batch)


def texts_in(document: Document) -> list[str]:
    if isinstance(document, Row):
        return []
    return [document] if isinstance(document, str) else [turn.content for turn in document]


def batches(documents: Iterable[Document], characters: int) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += sum(map(len, texts_in(document))) + 100  # a document costs memory however short it is
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
