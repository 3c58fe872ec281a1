"""HumanEval and its single-line infilling: exact match, and pass@k by running the completed programs."""

import math
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab import children
from forge_lab.children.program import PASSED
from forge_lab.data.fim import Sentinels
from forge_lab.data.text.files import open_text, read_json_values
from forge_lab.data.tokenizer import Tokenizer, check_text
from forge_lab.errors import ForgeError, first_line
from forge_lab.evaluation.function_body import BUILTINS, function_body
from forge_lab.evaluation.scorer import CUT, Scorer, progress_bar
from forge_lab.paths import user_path
from forge_lab.scores import Score, ratio_with_error
from forge_lab.settings import EvalSettings, FimSettings

# Arguments of `datasets.load_dataset`. The infilling set has a loading script, which `datasets` no longer runs.
HUB: dict[str, dict[str, Any]] = {
    "humaneval": {"path": "openai/openai_humaneval", "split": "test"},
    "infilling": {
        "path": "json",
        "data_files": "hf://datasets/loubnabnl/humaneval_infilling/data/HumanEval-SingleLineInfilling.jsonl",
        "split": "train",
    },
}
LONGEST_LINE = 96  # tokens
# The limit is on CPU time, so that a busy machine fails no program. This many times the limit ends one that sleeps.
WALL_TIME_FACTOR = 5


class Problem(NamedTuple):
    """A record of HumanEval. With a `suffix`, the solution is the line between the prompt and the suffix."""

    prompt: str
    canonical_solution: str
    test: str
    entry_point: str
    suffix: str | None = None

    def program(self, completion: str) -> str:
        """Return the completed source, followed by its test."""
        # A worker that multiprocessing spawns imports the program again, and must not start the test again.
        first = 'if __import__("multiprocessing").current_process().name == "MainProcess":'
        test = f"{self.test}\n{first} check({self.entry_point})"
        helpers = set(re.findall(r"\n(?:async def |def |class )?(\w+)", completion)) - {self.entry_point}
        if shared := helpers.intersection(re.findall(r"\w+", self.test)):
            # With a copy of the names, the test's `check` replaces no helper, and no helper replaces its builtins.
            names = f"{{k: v for k, v in _b.globals().items() if k not in {sorted(shared & BUILTINS)}}}"
            test = f"import builtins as _b\n_b.exec({test!r}, {names})"
        return f"{self.prompt}{completion}{self.suffix or ''}\n{test}\n"

    def answer(self, text: str) -> str:
        """Return the part of a completion that is scored."""
        return text if self.suffix is not None else function_body(self.prompt, text, self.entry_point)


def load_problems(source: str) -> list[Problem]:
    """Read `humaneval` or `infilling` from the Hub, or a file of JSON records, which may be compressed."""
    path = user_path(source)
    if source in HUB and not path.is_file():
        try:
            import datasets

            records = list(enumerate(datasets.load_dataset(**HUB[source]), 1))
        except Exception as error:  # datasets passes on whatever the network raises
            raise ForgeError(
                f"Cannot reach the data of {source} on the Hub ({first_line(error)}). Check the network, or "
                "give the path of its .jsonl.gz from OpenAI's human-eval or human-eval-infilling repository."
            ) from None
        return _problems(records, source)
    if not path.is_file():
        raise ForgeError(f"{source} is not a file. Set code to humaneval, infilling, or a file of problems.")
    with open_text(path) as text:
        return _problems(read_json_values(text, path), source)


def _problems(records: Iterable[tuple[int, Any]], source: str) -> list[Problem]:
    problems: list[Problem] = []
    for line, record in records:
        fields = record if isinstance(record, dict) else {}
        infilling = problems[0].suffix is not None if problems else fields.get("suffix") is not None
        names = Problem._fields if infilling else Problem._fields[:-1]
        if missing := [name for name in names if not isinstance(fields.get(name), str)]:
            raise ForgeError(
                f"{source}, line {line} has no text in {missing[0]}. Give records like HumanEval's."
            )
        if not infilling and fields.get("suffix") is not None:
            raise ForgeError(
                f"{source}, line {line} has a suffix, and the first problem has none. Split the file."
            )
        if infilling and fields["canonical_solution"].partition("\n")[1:] != ("\n", ""):
            raise ForgeError(
                f"{source}, line {line} asks for other than one whole line. Give the single-line set."
            )
        problems.append(Problem(*(check_text(fields[name]) for name in names)))
    if not problems:
        raise ForgeError(f"{source} holds no problem. Give records like HumanEval's.")
    return problems


def score_code(scorer: Scorer, name: str, problems: Sequence[Problem], fim: FimSettings) -> list[Score]:
    """Complete each problem `samples` times. Return exact match and, with `run_code`, pass@k."""
    settings = scorer.settings
    count = settings.samples
    asked = [problem for problem in problems[: settings.limit] for _ in range(count)]
    if asked[0].suffix is None:
        completions = _function_bodies(scorer, asked)
    else:
        completions = _masked_lines(scorer, asked) if scorer.bound else _infilled_lines(scorer, asked, fim)
    pairs = [(problem, problem.answer(text)) for problem, text in zip(asked, completions, strict=True)]

    def score(metric: str, outcomes: list[bool], k: int = 1) -> Score:
        right = [sum(outcomes[start : start + count]) for start in range(0, len(outcomes), count)]
        chances = [pass_at_k(count, correct, k) for correct in right]
        return Score(name, metric, *ratio_with_error(chances, [1] * len(right)), 0.0, len(right))

    scores = []
    if settings.run_code:
        passed = run_programs([problem.program(text) for problem, text in pairs], settings)
        scores = [score(f"pass@{k}", passed, k) for k in sorted({1, 10, 100, count}) if k <= count]
    exact = [text.rstrip() == problem.answer(problem.canonical_solution).rstrip() for problem, text in pairs]
    return [*scores, score("exact_match", exact)]


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _function_bodies(scorer: Scorer, problems: Sequence[Problem]) -> list[str]:
    """Continue each problem's function, past its end, since its helpers may follow it.

    The prompt's last newline is left to the model, since most tokenizers merge it with the next indentation.
    """
    tokenizer = scorer.text_tokenizer()
    prompts = [tokenizer.encode_prompt(problem.prompt.removesuffix("\n")) for problem in problems]
    results = scorer.complete(prompts, ["\nif __name__"], _special_ids(tokenizer))
    texts = [result.text or "" for result in results]
    return [
        text.removeprefix("\n") if problem.prompt.endswith("\n") else text
        for problem, text in zip(problems, texts, strict=True)
    ]


def _special_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that are not text, such as the end of a turn and FIM's sentinels. Each ends the code."""
    return [number for number, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special]


def _infilled_lines(scorer: Scorer, problems: Sequence[Problem], fim: FimSettings) -> list[str]:
    """Generate each missing line with the model's FIM sentinels, in the order that it was trained on most."""
    tokenizer = scorer.text_tokenizer()
    try:
        sentinels = Sentinels.find(tokenizer, fim.fim_extra_tokens)
    except ForgeError:
        raise ForgeError(
            "This model's tokenizer has no fill-in-the-middle tokens. Leave infilling out, or train with a fim_rate."
        ) from None
    length = scorer.settings.given().get("gen_length", min(LONGEST_LINE, scorer.context // 4))
    room = scorer.prompt_room(length) - len(tokenizer.begin_ids) - 3
    prompts = []
    for problem in problems:
        before, after = _around_hole(scorer, problem, room)
        prompts.append(tokenizer.begin_ids + sentinels.arrange(before, [], after, fim.fim_spm_rate >= 0.5))
    results = scorer.complete(prompts, ["\n"], {*sentinels, *_special_ids(tokenizer)}, gen_length=length)
    return [f"{result.text}\n" for result in results]


def _masked_lines(scorer: Scorer, problems: Sequence[Problem]) -> list[str]:
    """Generate each missing line by diffusion. The model gets as many masks as the true line has tokens."""
    tokenizer, prompts = scorer.text_tokenizer(), []
    scorer.notes["Lines filled in with their true length given"] += len(problems)
    if scorer.block_size:
        scorer.notes["Lines filled in by a block model, which sees no suffix past its block"] += len(problems)
    for problem in problems:
        masks = [scorer.model.config.mask_token_id] * len(tokenizer.encode_piece(problem.canonical_solution))
        before, after = _around_hole(scorer, problem, scorer.context - len(masks) - len(tokenizer.begin_ids))
        prompts.append(tokenizer.begin_ids + before + masks + after)
    texts = (tokenizer.decode_piece(result.tokens) for result in scorer.complete(prompts, gen_length=0))
    return [text.partition("\n")[0] + "\n" for text in texts]


def _around_hole(scorer: Scorer, problem: Problem, room: int) -> tuple[list[int], list[int]]:
    """Return the ids before and after the hole. If they exceed `room`, keep those nearest to the hole."""
    before, after = map(scorer.text_tokenizer().encode_piece, (problem.prompt, problem.suffix or ""))
    room = max(room, 1)
    scorer.notes[CUT] += len(before) + len(after) > room
    after = after[: max(room - len(before), room // 3)]
    return before[max(len(before) + len(after) - room, 0) :], after


def run_programs(programs: Sequence[str], settings: EvalSettings) -> list[bool]:
    """Return whether each program runs to its end, in a process and a folder of its own.

    It runs as a module and not as `__main__`, with empty input, and dies with this process. The limits on time and
    memory guard against mistakes. This is no sandbox: a program has the user's rights.
    """
    limits = str(settings.time_limit), str(settings.memory_limit << 20)
    command = children.python("forge_lab.children.program:main", *limits)
    runs = partial(_runs, command, WALL_TIME_FACTOR * settings.time_limit)
    if not runs(""):
        raise ForgeError("Even an empty program fails within memory_limit and time_limit. Raise them.")
    distinct, passed = list(dict.fromkeys(programs)), {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with children.pool(min(cores or 1, 8)) as pool, progress_bar("Running", len(distinct)) as bar:
        for program, outcome in zip(distinct, pool.map(runs, distinct), strict=True):
            passed[program] = outcome
            bar.update()
    return [passed[program] for program in programs]


def _runs(command: list[str], seconds: float, program: str) -> bool:
    """Run one program in a subprocess, and return whether it reached its end within the limits."""
    inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "program.py").write_text(program, "utf-8", "surrogatepass")
        own = {
            "HOME": folder,
            "TMPDIR": folder,
            "PYTHONHASHSEED": "0",
            "PYTHONUTF8": "1",
            "OMP_NUM_THREADS": "1",
        }
        own["MALLOC_ARENA_MAX"] = "1"  # or else each thread reserves 64 MiB of the address space
        return children.run(command, seconds, folder, inherited | own, log=subprocess.DEVNULL)[0] == PASSED
