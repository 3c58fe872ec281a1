"""The cases that need a model which has learnt something: SmolLM2-135M on a CPU, as `load` returns it.

Random weights soon repeat one token, which guessing from the text would get for free.
"""

import inspect
import random
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

import forge_lab as fl
from forge_lab.benchmarks.harness import Bench, Contender, NotMeasuredError, Result, compare, peak_bytes
from forge_lab.benchmarks.models import stored_model
from forge_lab.decoding import generate
from forge_lab.errors import ForgeError
from forge_lab.evaluation import Scorer
from forge_lab.presets import BASES
from forge_lab.settings import GenerateSettings

PROSE = "When the first railways reached the coast, the fishing towns"
SAMPLING = {"temperature": 0.8, "top_p": 0.95}


def prose(bench: Bench) -> Result:
    """Time a text that seldom repeats itself, greedy and sampled, against transformers' `generate`."""
    with _models(bench) as (llm, peer):
        greedy = _race(bench, llm, peer, PROSE, 32, {}, {})
        sampled = _race(bench, llm, peer, PROSE, 32, SAMPLING, {"do_sample": True, **SAMPLING}, ", sampled")
    return Result(greedy.work, greedy.ways + sampled.ways, greedy.figures + sampled.figures)


def copying(bench: Bench) -> Result:
    """Time an answer that mostly repeats its prompt, against transformers with its own prompt lookup."""
    code = textwrap.dedent(inspect.getsource(random.Random.triangular))[: 100 if bench.smoke else None]
    prompt = f"# Before\n{code}\n# After, with self.random renamed to self.draw\n{code[:50]}"
    with _models(bench) as (llm, peer):
        return _race(bench, llm, peer, prompt, 128, {}, {"prompt_lookup_num_tokens": 10})


def choices(bench: Bench) -> Result:
    """Time the log-likelihoods of four-way choices, through our adapter and lm-evaluation-harness's `hf` model."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from forge_lab.evaluation.harness import HarnessModel

    lines = [line for line in Path(random.__file__).read_text().splitlines() if line.strip()]
    pairs = [
        ("\n".join(lines[start : start + 8]), "\n" + lines[start + 8 + choice])
        for start in range(0, 16 if bench.smoke else 32, 8)
        for choice in range(4)
    ]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]

    def contender(scorer: Any, model: torch.nn.Module) -> Contender:
        return _with_memory(
            lambda: [score for score, _ in scorer.loglikelihood(requests, disable_tqdm=True)], model
        )

    with _models(bench) as (llm, peer):
        builders = {
            "ours": lambda: contender(HarnessModel(Scorer(llm.model, llm.tokenizer)), llm.model),
            "lm-evaluation-harness": lambda: contender(
                HFLM(peer, tokenizer=str(llm.folder), batch_size=16), peer
            ),
        }
        return compare(bench.on_cpu(), f"{len(pairs)} answers, scored by {_name(bench)} on the CPU", builders)


def _race(
    bench: Bench,
    llm: Any,
    peer: Any,
    prompt: str,
    count: int,
    ours: dict[str, Any],
    theirs: dict[str, Any],
    label: str = "",
) -> Result:
    """Time `count` tokens. Greedy tokens must be the same, and sampled ones as many."""
    ids, count = llm.prompt_ids(prompt), bench.size.new_tokens if bench.smoke else count

    def transformers() -> list[int]:
        torch.manual_seed(bench.workspace.seed)
        found = peer.generate(
            torch.tensor([ids]), max_new_tokens=count, pad_token_id=0, eos_token_id=[], **theirs
        )
        return found[0, len(ids) :][:count].tolist()

    def contender(run: Callable[[], list[int]], model: torch.nn.Module) -> Contender:
        found = _with_memory(run, model)
        found.units, found.check = count, lambda tokens: [len(tokens)] if ours else tokens
        return found

    settings = GenerateSettings(gen_length=count, seed=bench.workspace.seed, **ours)
    name = "transformers" + " with prompt lookup" * ("prompt_lookup_num_tokens" in theirs)
    builders = {
        f"ours{label}": partial(contender, lambda: generate(llm.model, ids, settings).tokens, llm.model),
        f"{name}{label}": partial(contender, transformers, peer),
    }
    work = f"a token of {count} after {len(ids)}, from {_name(bench)} on the CPU"
    return compare(bench.on_cpu(), work, builders, tolerance=1e-9)


def _with_memory(run: Callable[[], Any], model: torch.nn.Module) -> Contender:
    return Contender(run, peak_bytes=partial(peak_bytes, torch.device("cpu"), run, list(model.parameters())))


def _name(bench: Bench) -> str:
    return "random weights" if bench.smoke else BASES["cpu"]


@contextmanager
def _models(bench: Bench) -> Iterator[tuple[Any, Any]]:
    """Yield the model as `load` returns it, and as transformers loads it in fp32."""
    from transformers import AutoModelForCausalLM

    with stored_model(bench.on_cpu()) if bench.smoke else nullcontext(BASES["cpu"]) as source:
        try:
            llm = fl.load(source, device="cpu")
        except ForgeError:
            raise NotMeasuredError(
                f"{source} is not downloaded, which notebook 06 or `fl.load` does"
            ) from None
        yield llm, AutoModelForCausalLM.from_pretrained(llm.folder, dtype=torch.float32)
