"""A corpus's documents to rows of ids, on all cores."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from forge_lab.data.chat import HeadingFormat, TemplateFormat
from forge_lab.data.formats.token_file import Row
from forge_lab.data.text.documents import Document
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import ConvertSettings

BATCH = 2_000_000  # characters handed to the tokenizer's threads at once


class Encoder:
    def __init__(self, tokenizer: Tokenizer, settings: ConvertSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._separator = settings.split_sample
        self._separator_id = tokenizer.backend.token_to_id(self._separator or "")
        if self._separator and self._separator_id is None:
            raise ForgeError(
                f"split_sample {self._separator} is not a token of this tokenizer. A trained BPE has <|file_sep|>."
            )

    def rows(self, documents: Iterable[Document]) -> Iterator[Row]:
        """In order. Two batches are under way, so that the cores stay busy while this thread reads and writes."""
        with ThreadPoolExecutor(2) as pool:
            running = []
            for batch in batches(documents, BATCH):
                running.append(pool.submit(self._encode, batch))
                if len(running) > 2:
                    yield from running.pop(0).result()
            for future in running:
                yield from future.result()

    def _encode(self, batch: list[Any]) -> list[Row]:
        if not isinstance(batch[0], str):
            return self._chat.encode_batch(batch)
        end = [self._tokenizer.eos_id]
        if not self._separator:
            return [Row(np.array(ids + end, np.int32)) for ids in self._tokenizer.encode_batch(batch)]
        split = [text.split(self._separator) for text in batch]
        encoded = iter(self._tokenizer.encode_batch([part for parts in split for part in parts]))
        joined = ([token for _ in parts for token in (*next(encoded), self._separator_id)] for parts in split)
        return [Row(np.array(ids[:-1] + end, np.int32)) for ids in joined]

    @cached_property
    def _chat(self) -> HeadingFormat | TemplateFormat:
        templated = self._settings.chat_template and self._tokenizer.config.get("chat_template")
        return (TemplateFormat if templated else HeadingFormat)(self._tokenizer)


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
