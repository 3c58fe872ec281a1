"""Loading a user's reward functions, and calling them as TRL's GRPOTrainer does."""

import asyncio
import copy
import functools
import inspect
import math
import pkgutil
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from forge_lab.data.feedback import Question
from forge_lab.errors import ForgeError, RewardError, first_line, suggestion
from forge_lab.paths import user_path
from forge_lab.settings.tune import Reward, name_of

SHOWN = 400  # characters of a prompt or an answer in a message
_siblings: list[str] = []  # the modules that the last reward's file imported from beside it


def load_reward(reward: str) -> Reward:
    """Return `reward` with its functions. This runs the files that it names, so it must come from the user."""
    if isinstance(reward, Reward):
        return reward
    modules = functools.cache(_run_file)
    functions = []
    for each in reward.split(","):
        source, _, name = each.strip().rpartition(":")
        if not (source and name):
            raise ForgeError(
                f"reward cannot be {each!r}. Name a file and its function, as in rewards.py:score."
            )
        try:
            module = modules(source) if source.endswith(".py") else pkgutil.resolve_name(source)
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise ForgeError(
                f"Cannot load the reward {each}: {_describe(error)}. Fix that file, or the name."
            ) from None
        if not callable(function := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if callable(value)]
            raise ForgeError(
                f"{source} has no function {name}. {suggestion(name, known) if known else 'Add it.'}"
            )
        functions.append(function)
    return Reward.of(functions, reward)


def _run_file(source: str) -> ModuleType:
    """Run a file as a new module, which can import the files beside it."""
    path = user_path(source).resolve()
    code = compile(path.read_bytes(), path, "exec")  # an import could take stale bytecode for a quick edit
    module = sys.modules[f"reward_{path.stem}"] = ModuleType(f"reward_{path.stem}")
    module.__file__ = str(path)
    for name in _siblings:  # an earlier reward's may have been edited since, or share a name with this one's
        sys.modules.pop(name, None)
    folders = dict.fromkeys([_Folder(path.parent), *(entry for entry in sys.path if type(entry) is _Folder)])
    sys.path[:] = [*(entry for entry in sys.path if type(entry) is not _Folder), *folders]
    loaded = set(sys.modules)
    try:
        exec(code, vars(module))
    finally:
        _siblings[:] = [
            n
            for n in list(sys.modules)
            if (top := n.split(".")[0]) not in loaded and _is_in(path.parent, top)
        ]
    return module


class _Folder(str):
    """An entry of `sys.path` that is there for a reward's file."""


def _is_in(folder: Path, module: str) -> bool:
    """Return whether a loaded top-level module is a file or a package in `folder`."""
    found = sys.modules.get(module)
    places = getattr(found, "__path__", None) or [getattr(found, "__file__", None) or ""]
    return any(Path(place).parent == folder for place in places)


class Judgement:
    """The rewards of some answers. Raises `RewardError` if a function fails or returns something else.

    Args:
        functions: The reward functions, whose results are added up.
        questions: The prompt of each answer.
        ids: Each answer's sampled ids, with any end token.
        texts: Each answer's text, without special tokens.
        state: Is passed on as `trainer_state`.

    Attributes:
        rewards: [answers]: NaN where every function returned None.
        metrics: The values of each name that a function logged, and the rewards of each of several functions.
        extras: The columns that a function logged.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        questions: Sequence[Question],
        ids: Sequence[list[int]],
        texts: Sequence[str],
        state: Any,
    ) -> None:
        self._questions, self._ids, self._texts, self._state = questions, ids, texts, state
        self.metrics: defaultdict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[Any]] = {}
        found = np.array([self._rewards_of(function) if texts else [] for function in functions])
        self.rewards = np.where(np.isnan(found).all(0), np.nan, np.nansum(found, 0))
        names = list(map(name_of, functions))
        for place, name in enumerate(names) if len(names) > 1 else ():
            self.metrics[f"reward_{name}" + f"_{place + 1}" * (names.count(name) > 1)] += found[
                place
            ].tolist()

    def _rewards_of(self, function: Callable[..., Any]) -> list[float]:
        count = len(self._texts)
        try:
            returned = self._call(function, range(count))
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            culprit = next((index for index in range(count) if self._raises(function, index, type(error))), 0)
            raise self._error(function, f"raised {_describe(error)}", culprit) from None
        if not isinstance(returned, list) or len(returned) != count:
            found = f"{len(returned)} rewards" if isinstance(returned, list) else repr(returned)[:80]
            raise self._error(
                function, f"returned {found}, and must return a list of {count}, one for each answer", 0
            )
        for index, value in enumerate(returned):
            if not _is_reward(value):
                raise self._error(
                    function, f"returned {repr(value)[:80]}, and must return a finite number or None", index
                )
        return [math.nan if value is None else float(value) for value in returned]

    def _raises(self, function: Callable[..., Any], index: int, kind: type[BaseException]) -> bool:
        try:
            self._call(function, [index])
        except (Exception, SystemExit) as error:
            return type(error) is kind
        return False

    def _call(self, function: Callable[..., Any], indices: Sequence[int]) -> Any:
        """Call a function on some of the answers. Without `**kwargs`, it gets only the keywords that it names."""
        asked = [(self._questions[index], self._texts[index]) for index in indices]
        columns = {name: [each.columns.get(name) for each, _ in asked] for name in asked[0][0].columns}
        columns.pop("completion", None)
        columns["prompts"] = [each.prompt for each, _ in asked]
        columns["completions"] = [
            text if isinstance(each.prompt, str) else [{"role": "assistant", "content": text}]
            for each, text in asked
        ]
        columns["completion_ids"] = [self._ids[index] for index in indices]
        # Copied one by one, so that a function which edits a value changes no other answer's and no later step's.
        keywords: dict[str, Any] = {
            name: list(map(copy.deepcopy, values)) for name, values in columns.items()
        }
        keywords |= {
            "trainer_state": self._state,
            "log_metric": lambda name, value: self.metrics[str(name).removeprefix("val_")].append(
                float(value)
            ),
            "log_extra": lambda column, values: self.extras.update({str(column): list(values)}),
        }
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
        if inspect.isawaitable(returned := function(**keywords)):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread is running an event loop
                returned = thread.submit(_event_loop().run_until_complete, returned).result()
        returned = returned.tolist() if hasattr(returned, "tolist") else returned
        is_list = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set)
        return list(returned) if is_list else returned

    def _error(self, function: Callable[..., Any], problem: str, index: int) -> RewardError:
        question = self._questions[index]
        prompt = question.prompt if isinstance(question.prompt, str) else question.prompt[-1]["content"]
        return RewardError(
            f"The reward {name_of(function)} {problem}.\n  Prompt: {prompt[:SHOWN]!r}\n"
            f"  Answer: {self._texts[index][:SHOWN]!r}\n  Other columns: {', '.join(question.columns) or 'none'}"
        )


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop of all async rewards. A client that a reward keeps is bound to the loop that first used it."""
    return asyncio.new_event_loop()


def _is_reward(value: Any) -> bool:
    try:
        return value is None or (not isinstance(value, str | bytes) and not math.isinf(value))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return False


def _describe(error: BaseException) -> str:
    """Return an exception's type and message, and the line of the user's own function at which it arose."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [
        frame for frame in frames if not frame.filename.startswith((sys.base_prefix, sys.prefix, "<frozen"))
    ]
    where = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return f"{type(error).__name__} ({first_line(error)}){where}"
