"""The adapter to EleutherAI's lm-evaluation-harness. It cuts long prompts as the harness's `hf` model does."""

import difflib
import json
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch.utils._pytree import tree_leaves

from forge_lab.data.conversations.chat import AnswerReader, Layout, heading_template
from forge_lab.errors import ForgeError, first_line
from forge_lab.evaluation.scorer import Likelihood, Scorer, continuation_row
from forge_lab.scores import Score, ratio_with_error
from forge_lab.settings.evaluate import EvalSettings

try:
    import datasets
    import lm_eval
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import get_rolling_token_windows, handle_non_serializable, make_disjoint_window
except ImportError as error:
    raise ForgeError(
        f"tasks need lm-evaluation-harness ({first_line(error)}). Run `pip install 'lm_eval>=0.4.13'`."
    ) from None

_ACCURACIES = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info", "exact_match")
_ROLLING = ("word_perplexity", "byte_perplexity", "bits_per_byte")
_USUAL_SEED = 1234  # the harness's, for all but Python's `random`. Our seed 0 gives its few-shot examples
_ANSWER = "\ufdd07190462853\ufdd1"  # stands for an answer in a chat template. No real text contains it
MERGED = "Answers scored together with the end of their prompt, which the tokenizer merges with them"


class HarnessModel(TemplateLM):
    """A wrapper that lets a `Scorer` be the `model` of `lm_eval.simple_evaluate`."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer, self._tokenizer = scorer, scorer.text_tokenizer()
        # Unlike our tokenizer, this copy encodes text such as "<|im_end|>" as the special token. Prompts rely on it.
        self._backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        self._bos: str = self._tokenizer.config.get("bos_token") or ""
        # Each prompt that the chat template made, with its conversation if the next answer has not begun.
        self._chats: dict[str, list[dict[str, str]] | None] = {}

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        bos_id = self._backend.token_to_id(self._bos)
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.sha256

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Encode text, after the tokens that begin every text unless it spells them. A template adds its own."""
        ids, begin = self._backend.encode(string, add_special_tokens=False).ids, self._tokenizer.begin_ids
        if add_special_tokens is None:
            add_special_tokens = string not in self._chats
        return begin + ids if add_special_tokens and ids[: len(begin)] != begin else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        prompt = self._render(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        self._chats[prompt] = chat_history if add_generation_prompt else None
        return prompt

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Likelihood]:
        return self._loglikelihood_tokens([(r.args, *self._encode_pair(*r.args)) for r in requests])

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Encode both as one text, and split it before the first token that holds any of the continuation.

        White space at the context's end is scored with the continuation, unless it merges with what precedes it.
        """
        encode = partial(self.tok_encode, add_special_tokens=context not in self._chats)
        if chat := self._chats.get(context):
            # A template may put a space or an empty think block between its prompt and a plain answer.
            before, found, _ = self._render([*chat, {"role": "assistant", "content": _ANSWER}]).partition(
                _ANSWER
            )
            if found:
                context = before.removesuffix(" ") if continuation.startswith(" ") else before
        whole = encode(context + continuation)
        for text in (context.rstrip(), context):
            own = encode(text)
            split = next((n for n, token in enumerate(own) if whole[n : n + 1] != [token]), len(own))
            if split == len(own):
                break
        else:
            self.scorer.notes[MERGED] += bool(split < len(encode(context.rstrip())))
        if not split and whole[:1] == [self.prefix_token_id]:
            split = 1
        if split >= len(whole):
            raise ForgeError(
                f"The answer after {context[-40:]!r} is empty, so it has no likelihood. Fix the task."
            )
        return whole[:split], whole[split:]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Likelihood]:
        rows = [
            continuation_row(context or [self.prefix_token_id], tokens) for _, context, tokens in requests
        ]
        return self.scorer.likelihoods(rows, progress=True)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        owners, rows, totals = [], [], [0.0] * len(requests)
        for number, request in enumerate(requests):
            ids, begin = self.tok_encode(request.args[0]), self._tokenizer.begin_ids or [self.prefix_token_id]
            text = ids[len(self._tokenizer.begin_ids) :]
            windows = get_rolling_token_windows(begin[1:] + text, begin[0], self.scorer.longest_row - 1, 1)
            for place, (context, tokens) in enumerate(map(make_disjoint_window, windows)):
                given = 0 if place else len(begin) - 1
                owners.append(number)
                rows.append(continuation_row(context + tokens[:given], tokens[given:]))
        for number, likelihood in zip(owners, self.scorer.likelihoods(rows, progress=True), strict=True):
            totals[number] += likelihood.log_prob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        alike: dict[tuple[str, AnswerReader], list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault((repr(request.args[1]), self._reader(request.args[0])), []).append(number)
        texts, added = [""] * len(requests), self._backend.get_added_tokens_decoder()
        for (_, reader), numbers in alike.items():
            end_ids = [self._layout.end_id] if reader.chat else []
            options = dict(normalize_gen_kwargs(requests[numbers[0]].args[1]))
            stop = [text for text in options.pop("until") if text]
            temperature = float(options.pop("temperature", 1))
            draw = {
                "gen_length": options.pop("max_gen_toks"),
                "temperature": temperature if options.pop("do_sample") else 0,
                "top_p": options.pop("top_p", None) or 1,
            }
            for name in options:
                self.scorer.notes[f"Prompts decoded without the task's {name}"] += len(numbers)
            prompts = [self.tok_encode(requests[number].args[0]) for number in numbers]
            results = self.scorer.complete(prompts, stop, end_ids, reader, **draw)
            for number, result in zip(numbers, results, strict=True):
                texts[number] = result.text or ""
                for token in added.keys() & result.tokens:
                    if added[token].special:
                        texts[number] = texts[number].replace(added[token].content, "")
        return texts

    def _reader(self, prompt: str) -> AnswerReader:
        """Return what finds the answer in the text that follows `prompt`."""
        space = self._layout.answer_space if self._chats.get(prompt) else ""
        chat = prompt in self._chats or self.scorer.settings.chat
        return AnswerReader("" if prompt.endswith(" ") else space, chat=chat)

    def _render(self, messages: list[dict[str, str]], **options: bool) -> str:
        try:
            return str(self._templated.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise ForgeError(
                f"The chat template refuses the task's conversation ({first_line(error)}). Leave chat off."
            ) from None

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._tokenizer)

    @cached_property
    def _templated(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        config = self._tokenizer.config
        roles = {
            role: token
            for role, token in config.items()
            if role.endswith("_token") and isinstance(token, str)
        }
        template = config.get("chat_template") or heading_template(self._tokenizer)
        return PreTrainedTokenizerFast(tokenizer_object=self._backend, chat_template=template, **roles)


class Tasks:
    """The harness's tasks that `settings` name, with their data loaded. Raises `ForgeError` if one cannot be."""

    def __init__(self, settings: EvalSettings) -> None:
        names = list(dict.fromkeys((settings.tasks or "").replace(",", " ").split()))
        folder = settings.include_path
        if folder and not folder.is_dir():
            raise ForgeError(f"{folder} is not a folder. Give include_path the folder of your task files.")
        if settings.run_code:  # the harness's code tasks ask for this consent as they are imported
            os.environ.setdefault("HF_ALLOW_CODE_EVAL", "1")
        self._manager = TaskManager(include_path=folder, include_defaults=False)
        if not set(names) <= set(self._manager.all_subtasks):  # listing the built-in tasks takes seconds
            self._manager = TaskManager(include_path=folder) if folder else _built_in_tasks()
        self._seed, self._folder = settings.seed, folder
        self._chosen: list[Any] = []
        self._tasks: dict[str, Any] = {}
        for name in dict.fromkeys(match for pattern in names for match in self._matching(pattern)):
            loaded = self._load(name)
            if repeated := loaded["tasks"].keys() & self._tasks.keys():
                raise ForgeError(f"{name} repeats the task {min(repeated)}. Leave one of them out.")
            self._tasks |= loaded["tasks"]
            self._chosen += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
        if not self._tasks:
            raise ForgeError("tasks names no task. Give names with commas, such as hellaswag,piqa.")
        for name, task in self._tasks.items():
            # The harness processes the documents once for the prompts and again for the answers. Both must agree.
            for config in (task.config, getattr(task, "fewshot_cfg", None)):
                if config is not None and config.process_docs:
                    config.process_docs = partial(_call_seeded, self._seed, config.process_docs)
            # The SCORE math tasks are not marked as unsafe, although sympy evaluates the model's answers as Python.
            if (getattr(task, "UNSAFE_CODE", False) or "robustness_math" in name) and not settings.run_code:
                raise _needs_consent(name)
            if getattr(task, "MULTIMODAL", False):
                raise ForgeError(f"{name} needs images or sound. Choose a task of text alone.")

    def score(self, scorer: Scorer) -> tuple[list[Score], dict[str, Any]]:
        """Return the scores, and the harness's own `results`."""
        settings = scorer.settings
        with _seeded(self._seed), redirect_stdout(sys.stderr):  # the harness prints, and stdout may be JSON
            output = lm_eval.simple_evaluate(
                HarnessModel(scorer),
                tasks=self._chosen,
                task_manager=self._manager,
                num_fewshot=settings.num_fewshot,
                limit=settings.limit,
                apply_chat_template=settings.chat,
                confirm_run_unsafe_code=settings.run_code,
                random_seed=None,
                numpy_random_seed=None,
                torch_random_seed=None,
                fewshot_random_seed=_USUAL_SEED + self._seed,
            )
        results = json.loads(json.dumps(output["results"], default=handle_non_serializable))
        groups_first = sorted(results, key=lambda name: name in self._tasks)
        scores = [
            s for name in groups_first for s in self._scores_of(name, results[name], output, scorer.bound)
        ]
        return scores, results

    def files(self) -> list[Path]:
        """Return the user's files that define the tasks and hold their data."""
        own = (
            [path for kind in ("*.yaml", "*.py") for path in self._folder.rglob(kind)] if self._folder else []
        )
        named = [(task.config.dataset_kwargs or {}).get("data_files") for task in self._tasks.values()]
        return [*own, *(Path(name) for name in tree_leaves(named) if isinstance(name, str))]

    def _matching(self, pattern: str) -> list[str]:
        if found := self._manager.match_tasks([pattern]):
            return found
        nearest = difflib.get_close_matches(pattern, self._manager.all_tasks, n=1)
        remedy = f"Did you mean {nearest[0]}?" if nearest else "List them with `lm-eval ls tasks`."
        raise ForgeError(f"The harness has no task {pattern}. {remedy}")

    def _load(self, name: str) -> dict[str, Any]:
        try:
            with _seeded(self._seed), redirect_stdout(sys.stderr):
                return self._manager.load([name])
        except Exception as error:  # from the network, `datasets`, or the task's own code
            if "HF_ALLOW_CODE_EVAL" in str(error):
                raise _needs_consent(name) from None
            hint = " For HumanEval, set code to humaneval or infilling." if "humaneval" in name else ""
            raise ForgeError(
                f"Cannot load the task {name} or reach its data ({first_line(error)}). Check the network, or its "
                f"task file. Offline, a task needs its data in the cache of `datasets` or in local files.{hint}"
            ) from None

    def _scores_of(self, name: str, result: dict[str, Any], output: Any, bound: bool) -> list[Score]:
        members = self._members(name, output["group_subtasks"])
        count = sum(output["n-samples"][member]["effective"] for member in members)
        kinds = {self._tasks[member].OUTPUT_TYPE for member in members}
        scores = []
        for key, value in result.items():
            metric, _, filtered = key.partition(",")
            if not filtered or metric.endswith("_stderr") or not isinstance(value, (int, float)):
                continue
            stderr = result.get(f"{metric}_stderr,{filtered}")
            if not isinstance(stderr, (int, float)):
                rolling = metric in _ROLLING and name in self._tasks
                stderr = _rolling_error(metric, value, output["samples"][name]) if rolling else None
            chance = self._chance(members, output["samples"]) if metric in _ACCURACIES else None
            label = metric if filtered == "none" else key
            scores.append(
                Score(name, label, value, stderr, chance, count, bound and kinds != {"generate_until"})
            )
        return scores

    def _members(self, name: str, groups: dict[str, list[str]]) -> list[str]:
        """Return the tasks in a group, at any depth, or the task itself."""
        if name in self._tasks:
            return [name]
        return [task for child in groups.get(name, []) for task in self._members(child, groups)]

    def _chance(self, names: Sequence[str], samples: dict[str, list[Any]]) -> float | None:
        """Return the accuracy of a uniform guess, or None unless every task is standard multiple choice."""
        tasks = {name: self._tasks[name] for name in names}
        if any(
            task.OUTPUT_TYPE != "multiple_choice" or task.config.process_results for task in tasks.values()
        ):
            return None
        odds = [1 / len(task.doc_to_choice(s["doc"])) for name, task in tasks.items() for s in samples[name]]
        return sum(odds) / len(odds)


@cache
def _built_in_tasks() -> Any:
    return TaskManager()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, from which a task may draw, and restore them afterwards.

    `datasets` must not cache meanwhile, or it would return what an earlier evaluation drew from another seed.
    """
    states, caching = (
        (random.getstate(), np.random.get_state(), torch.get_rng_state()),
        datasets.is_caching_enabled(),
    )
    random.seed(seed)
    np.random.seed((_USUAL_SEED + seed) % 2**32)
    torch.default_generator.manual_seed(_USUAL_SEED + seed)
    datasets.disable_caching()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if caching:
            datasets.enable_caching()


def _call_seeded(seed: int, function: Callable[[Any], Any], documents: Any) -> Any:
    with _seeded(seed):
        return function(documents)


def _needs_consent(task: str) -> ForgeError:
    return ForgeError(f"{task} runs generated code, and not in a sandbox. Set run_code to allow it.")


def _rolling_error(metric: str, value: float, samples: list[Any]) -> float | None:
    """Return the standard error of a perplexity over documents, which the harness leaves out.

    Each sample holds a document's log-probability, and its number of words or bytes.
    """
    error = ratio_with_error(*zip(*(sample[metric] for sample in samples), strict=True))[1]
    return error and error * (1 / math.log(2) if metric == "bits_per_byte" else value)
