"""The JSON Lines file that `generate` writes for a data set. It only grows, so an interrupted job can continue it."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from forge_lab.data.prompts import Prompt
from forge_lab.data.text.marks import is_mark
from forge_lab.data.text.records import (
    READ_AS_ANSWER,
    READ_AS_PROMPT,
    TEXT_KEYS,
    field_name,
    fields_of,
    holds_turns,
    message_text,
    parse_json_cell,
)
from forge_lab.errors import ForgeError, differences
from forge_lab.storage import lock_file, read_json, write_json

_OURS = ("prompt", "sample", "finish_reason")


class AnswerFile:
    """An open file of answers. `reasons` counts its lines by their `finish_reason`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.reasons = file, Counter[str]()

    @classmethod
    @contextmanager
    def open(
        cls, path: Path, recipe: dict[str, Any], planned: Iterator[tuple[Prompt, int | None]]
    ) -> Iterator[AnswerFile]:
        """Create and lock the file, or check that it is the start of this job's.

        Args:
            path: The file. A hidden one beside it holds `recipe`.
            recipe: Whatever decides the answers.
            planned: Each line's prompt, and the number of its sample if there are several.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        beside, remedy = path.with_name(f".{path.name}.recipe"), "Delete it, or choose another out."
        with path.open("a+b") as file:
            lock_file(file, path)
            answers = cls(file)
            if not file.tell():
                write_json(beside, recipe)
            elif not beside.is_file():
                raise ForgeError(f"{path} exists, and generate has no record of writing it. {remedy}")
            elif changes := differences(read_json(beside, "Choose another out."), recipe):
                raise ForgeError(
                    f"{path} was written in another way:{changes}\nUse the same, or choose another out."
                )
            elif wrong := answers._read(planned):
                raise ForgeError(f"Line {wrong:,} of {path} is not the one that generate wrote. {remedy}")
            yield answers

    def append(self, lines: Iterable[tuple[Prompt, int | None, str, str]]) -> None:
        """Write each prompt with its sample's number, its answer and the finish reason, and wait for the disk."""
        for prompt, sample, text, reason in lines:
            row = _columns(prompt, sample)
            completion = text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            self._file.write(_encoded(row | {"completion": completion, "finish_reason": reason}) + b"\n")
            self.reasons[reason] += 1
        self._file.flush()
        os.fsync(self._file.fileno())

    def _read(self, planned: Iterator[tuple[Prompt, int | None]]) -> int | None:
        """Count the lines, and drop a torn last one. Return the number of the first that belongs to no planned row."""
        file, end = self._file, 0
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not (task := next(planned, None)):
                return number
            start = _encoded(_columns(*task))[:-1]
            if not start.startswith(line[: len(start)].rstrip(b"\0")):  # a power cut can leave zeros
                return number
            try:
                self.reasons[json.loads(line)["finish_reason"]] += 1
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n"):
                    return number
                file.truncate(end)
                return None
            end += len(line)
        if not line.endswith(b"\n"):
            file.write(b"\n")
        return None


def _columns(prompt: Prompt, sample: int | None) -> dict[str, Any]:
    """Return a line's columns before the answer: the row's own, `prompt` in one of TRL's two forms, and `sample`.

    A column that `tune` would read in place of the new answer, or add to the prompt again, gets `original_` in front.
    """
    stored = fields_of(prompt.row, prompt.place)[prompt.key]
    is_text = prompt.key in ("prompt", *TEXT_KEYS) and not holds_turns(parse_json_cell(stored))
    asked = message_text(stored, prompt.place) if is_text else prompt.messages()
    taken = {*_OURS, *READ_AS_ANSWER}
    if prompt.key != "instruction":  # `tune` reads such a row from its own columns, and ignores `prompt`
        taken |= {"instruction", *(() if is_text else READ_AS_PROMPT)}
    row = {}
    for name, value in prompt.row.items():
        if field_name(name) == "prompt" and value == asked:
            name = "prompt"
        elif field_name(name) in taken or is_mark(field_name(name)):
            while name in prompt.row or name in row:
                name = f"original_{name}"
        row[name] = value
    return row | {"prompt": asked} | ({} if sample is None else {"sample": sample})


def _encoded(row: dict[str, Any]) -> bytes:
    """Return a row as JSON. What JSON lacks becomes text, such as a table's date, or null, such as NaN."""
    plain = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, ensure_ascii=False).encode(errors="backslashreplace")
