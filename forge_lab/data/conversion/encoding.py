"""Tokenising a corpus's documents on all cores."""

import multiprocessing
import os
import re
import signal
import threading
import time
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from typing import Any

import numpy as np

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.examples import Row
from forge_lab.data.text.records import Document, texts_in
from forge_lab.data.tokenizer import Tokenizer, has_known_pretokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import ConvertSettings

BATCH = 500_000  # characters handed to a worker at once
MAX_WORKERS = 32  # one process reads and writes for all of them
# Matches up to the next place where an ASCII letter or digit is followed by any other ASCII character. Every known
# tokenizer ends a word there. The first alternative is only a fast path for the usual case.
_STRETCH = re.compile(
    r"[^0-9A-Za-z]*[0-9A-Za-z]+(?![0-9A-Za-z\x80-\U0010ffff])"
    r"|.+?(?:(?<=[0-9A-Za-z])(?![0-9A-Za-z\x80-\U0010ffff])|\Z)",
    re.DOTALL,
)
MAX_CACHED = 4_000_000  # characters, which take about 50 MB
_Encoded = tuple[list[Row], Counter[str]]


class Encoder:
    """Tokenises documents. `notes` counts what the chat layout left out of those encoded so far."""

    def __init__(self, tokenizer: Tokenizer, settings: ConvertSettings) -> None:
        self._tokenizer = tokenizer
        self.notes: Counter[str] = Counter()
        # If the begin and end tokens are the same, as in OPT, one document's end token also begins the next.
        self._begin = np.array([i for i in tokenizer.begin_ids if i != tokenizer.eos_id], np.intc)
        self._separator = settings.split_sample
        self._separator_id = tokenizer.backend.token_to_id(self._separator or "")
        if self._separator and self._separator_id is None:
            raise ForgeError(
                f"split_sample {self._separator} is not a token of this tokenizer. A trained BPE has <|file_sep|>."
            )
        self._words = WordCache(tokenizer)

    def rows(self, documents: Iterable[Document]) -> Iterator[Row]:
        """Yield a row for each document, in order."""
        for rows, notes in self._encoded_batches(documents):
            self.notes += notes
            yield from rows

    def _encoded_batches(self, documents: Iterable[Document]) -> Iterator[_Encoded]:
        """Encode batches in worker processes. Threads would not help: the word cache and templates run in Python."""
        pending = batches(documents, BATCH)
        if first := next(pending, None):  # in this process, so that forked workers inherit what it loads
            yield self.encode(first)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers, running = min(cores, MAX_WORKERS), deque[Future[_Encoded]]()
        # Forked, so that a notebook or a script needs no __main__ guard. The workers never touch a GPU.
        pool = ProcessPoolExecutor(
            workers, multiprocessing.get_context("fork"), _init_worker, (self, os.getpid())
        )
        try:
            for batch in pending:
                running.append(pool.submit(_encode_in_worker, batch))
                if len(running) > 2 * workers:
                    yield running.popleft().result()
            for future in running:
                yield future.result()
        except BrokenProcessPool:
            raise ForgeError(
                "A tokenising process died, most often for lack of memory. Run it again to continue."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)

    def encode(self, batch: list[Any]) -> _Encoded:
        """Tokenise a batch of texts or conversations. Return their rows, and counts of what was left out."""
        if not isinstance(batch[0], str):
            chat = self._layout.format
            chat.notes = Counter()
            return chat.encode_batch(batch), chat.notes
        split = [text.split(self._separator) if self._separator else [text] for text in batch]
        encoded = iter(self._words.encode_batch([part for parts in split for part in parts]))
        rows = []
        for parts in split:
            ends: list[Any] = [*[self._separator_id] * (len(parts) - 1), self._tokenizer.eos_id]
            pieces = [ids for end in ends for ids in (next(encoded), [end])]
            rows.append(Row(np.concatenate([self._begin, *pieces], dtype=np.intc)))
        return rows, Counter()

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._tokenizer)


_worker_encoder: Encoder


def _init_worker(encoder: Encoder, parent: int) -> None:
    """Set up a forked worker, which ignores Ctrl-C and exits when its parent does."""
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of the parent's threads
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_in_worker(batch: list[Document]) -> _Encoded:
    return _worker_encoder.encode(batch)


def batches(documents: Iterable[Document], characters: int) -> Iterator[list[Document]]:
    """Group documents into lists of about `characters` characters."""
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += sum(map(len, texts_in(document))) + 100  # a document costs memory however short it is
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class WordCache:
    """Encodes texts to the tokenizer's ids, faster. BPE never merges across words, so each is encoded only once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder().values()
        self.usable = has_known_pretokenizer(tokenizer) and all(token.special for token in added)
        self._known: dict[str, bytes] = {}
        self._size = 0

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """Return the ids of each text, as int32 [length]."""
        if not self.usable:
            return [np.array(ids, np.intc) for ids in self._tokenizer.encode_batch(texts)]
        if self._size > MAX_CACHED:
            self._known, self._size = {}, 0
        known, split = self._known, [_STRETCH.findall(text) for text in texts]
        new = list(set[str]().union(*split).difference(known))
        known.update(
            zip(new, (array("i", ids).tobytes() for ids in self._tokenizer.encode_batch(new)), strict=True)
        )
        self._size += sum(map(len, new))
        return [np.frombuffer(b"".join(map(known.__getitem__, stretches)), np.intc) for stretches in split]
