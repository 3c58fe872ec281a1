"""Measurements of results, not of speed, behind the docs' tables. Each signature is that study's command line."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import forge_lab as fl
from forge_lab.errors import ForgeError
from forge_lab.migration import Build, toolchain
from forge_lab.migration.draft import Draft
from forge_lab.migration.pairs import Pair, leftovers, split, write
from forge_lab.migration.pairs.scoring import MethodScore, score
from forge_lab.migration.rules.code import Code
from forge_lab.migration.running.build import build
from forge_lab.migration.toolchain import Compiler, hipify_perl
from forge_lab.migration.tree import File, read_tree
from forge_lab.recipes import migration_scores
from forge_lab.recipes.loading import model_folder
from forge_lab.recipes.tune import Answerer, answerer
from forge_lab.runs import Run
from forge_lab.storage import write_json

__all__ = ["diffusion_conversion", "pairs", "real_programs", "real_projects", "repairs"]

BASE = "HuggingFaceTB/SmolLM2-135M"
REPAIR_LENGTH = 160  # tokens: more than any repair's target has
PLATFORM = "#ifndef __HIP_PLATFORM_AMD__\n#define __HIP_PLATFORM_AMD__\n#endif\n"


def diffusion_conversion(
    model: str,
    shards: Path,
    *,
    block_size: int = 4,
    max_steps: int = 100,
    batch_size: int = 4,
    context: int = 128,
    val_examples: int = 64,
    max_lr: float = 1e-3,
    seed: int = 0,
) -> None:
    """Measure how much a diffusion model gains by starting from an autoregressive model.

    Three models of its shape train with AdamW on the same examples: from random weights, converted, and converted
    with shifted logits. Their validation loss is an upper bound on the negative log-likelihood.
    """
    train = partial(
        fl.pretrain,
        objective="diffusion",
        recipe="classic",
        block_size=block_size,
        data_dir=shards,
        context=context,
        batch_size=batch_size,
        grad_accum=1,
        max_steps=max_steps,
        val_every=max_steps,
        val_examples=val_examples,
        schedule="wsd",
        max_lr=max_lr,
        min_lr=max_lr / 10,
        warmup_steps=max_steps // 10,
        seed=seed,
    )
    starts: dict[str, dict[str, Any]] = {
        "from scratch": {"config": str(model_folder(model) / "config.json")},
        "converted": {"init": model},
        "converted, shifted logits": {"init": model, "shifted_logits": True},
    }
    rows = []
    for name, start in starts.items():
        with TemporaryDirectory() as folder:
            result = train(run_dir=Path(folder, "run"), **start)
            if not result or result.state != "finished":
                raise ForgeError("Training was stopped, so there is nothing to compare.")
            first, *_, last = result.run.rows("val_loss")
        rows.append([name, f"{first['val_loss']:.3f}", f"{last['val_loss']:.3f}"])
    _print_table(["nats a token", "step 0", f"step {max_steps}"], rows)


def pairs(
    *,
    run_dir: Path = Path("work/migration"),
    model: str = BASE,
    max_steps: int = 250,
    part: Literal["val", "test"] = "test",
    per_family: int = 6,
    arch: str = "gfx90a",
    json: Path | None = None,
) -> None:
    """Score hipify, the rules, and a model before and after tuning, on held-out families of pairs.

    A run in run_dir is scored as it is. Otherwise an adapter for the model is tuned there first. The file json gets
    the scores and every answer.
    """
    held_out, compiler = migration_scores.held_out(per_family, part), migration_scores.find_compiler(arch)
    if not Run(run_dir).record():
        _tune(run_dir, model, max_steps, val_examples=8, val_every=125)
    answers = migration_scores.answer(
        held_out, *_answerers(run_dir, migration_scores.ANSWER_LENGTH), compiler
    )
    _report(held_out, score(held_out, answers, compiler), answers, run_dir, compiler, json)


def repairs(
    *,
    run_dir: Path = Path("work/repairs"),
    model: str = BASE,
    max_steps: int = 150,
    part: Literal["val", "test"] = "test",
    per_family: int = 2,
    tries: int = 2,
    arch: str = "auto",
    json: Path | None = None,
) -> None:
    """Like `pairs`, for compile errors that the rules cannot fix. Each model patches them inside `migrate`."""
    held_out, compiler = migration_scores.held_out(per_family, part, repairs=True), Compiler.find(arch)
    if not Run(run_dir).record():
        dataset = write(split(leftovers())["train"], f"{run_dir}_pairs.jsonl")
        validation = {"val_examples": 4, "val_every": 150, "val_fraction": 0.02}
        _tune(run_dir, model, max_steps, dataset=dataset, schedule_steps=max_steps, **validation)
    base, tuned = _answerers(run_dir, REPAIR_LENGTH)
    scores, answers = migration_scores.compare_repairs(held_out, base, tuned, compiler, tries)
    _report(held_out, scores, answers, run_dir, compiler, json)


def _tune(run_dir: Path, model: str, max_steps: int, **more: Any) -> None:
    more |= {"batch_size": 2, "grad_accum": 1, "max_lr": 1e-3, "min_lr": 5e-5, "warmup_steps": 10}
    fl.tune(run_dir=run_dir, model=model, max_steps=max_steps, lora_targets="all", lora_dropout=0.0, **more)


def _answerers(run_dir: Path, length: int) -> tuple[Answerer, Answerer]:
    """Return a tuning run's base model, and its latest checkpoint."""
    run = Run(run_dir)
    if not (base := (run.record() or {}).get("settings", {}).get("model")):
        raise ForgeError(f"{run.path} is not a run of `forge-lab tune`. Give one, or a new folder.")
    print(f"The base is {base}, and the tuned model {run.latest_checkpoint()}.")
    return answerer(base, gen_length=length), answerer(run.latest_checkpoint(), gen_length=length)


def _report(
    held_out: Sequence[Pair],
    scores: Sequence[MethodScore],
    answers: dict[str, list[str]],
    run_dir: Path,
    compiler: Compiler | None,
    json: Path | None,
) -> None:
    checked = f"{compiler.version} for {compiler.arch}" if compiler else "no compiler"
    print(f"{len(held_out)} pairs of {len({pair.family for pair in held_out})} families; {checked}\n")
    _print_table(*migration_scores.table(scores))
    kinds = scores[0].match_by_kind
    rows = [[kind, *("{}/{}".format(*one.match_by_kind[kind]) for one in scores)] for kind in kinds]
    _print_table(["match", *(one.name for one in scores)], rows)
    if json:
        json.parent.mkdir(parents=True, exist_ok=True)
        about = {"run_dir": str(run_dir), "compiler": checked, "scores": list(map(asdict, scores))}
        write_json(json, about | {"pairs": list(map(asdict, held_out)), "answers": answers})


def real_projects(
    projects: list[str],
    *,
    arch: str = "auto",
    keep: Path | None = None,
    only: Literal["migrate", "hipify-perl"] | None = None,
) -> None:
    """Count the CUDA projects, each FOLDER[:TARGET], that link after `migrate --build` and after hipify-perl.

    This executes the projects' build files. hipify-perl ports no build file, so none of its ports would build as it
    is. For a fair comparison, its sources get our ported build files and two fixes that flags could supply: the macro
    that HIP's headers need under g++, and the folder of hipblas.h. The new folder keep gets the ports.
    """
    compiler = Compiler.find(arch)

    def ours(folder: Path, target: str | None, out: Path) -> list[Build]:
        return fl.migrate(folder, out=out, arch=compiler.arch, build=True, build_target=target).builds

    def theirs(folder: Path, target: str | None, out: Path) -> list[Build]:
        files = read_tree(folder, out)
        draft = Draft(files, folder.resolve(), compiler.arch, out.with_name(f"{out.name}_scratch"))
        sources = [file for file in files if draft.uses_gpu(file)]
        for file, text in zip(sources, hipify_perl([file.text or "" for file in sources]), strict=True):
            for header in ("<hipblas.h>", '"hipblas.h"'):
                text = text.replace(header, "<hipblas/hipblas.h>")
            draft.store({file.output: PLATFORM + text.removeprefix("\ufeff").replace('.cu"', '.hip"')})
        draft.write(out)
        return build(draft, out, target)[0]

    tools = {"migrate": ours, "hipify-perl": theirs}
    linked = dict.fromkeys([only] if only else tools, 0)
    with TemporaryDirectory() as scratch:
        for index, project in enumerate(projects):
            folder, _, target = project.partition(":")
            for tool in linked:
                out = (keep or Path(scratch)) / tool / f"{index}_{Path(folder).name}"
                builds = tools[tool](Path(folder), target or None, out)
                linked[tool] += all(one.outcome == "links" for one in builds)
                print(f"{project}, {tool}:", *builds, sep="\n", flush=True)
    for tool, count in linked.items():
        print(f"{tool}: {count} of {len(projects)} link for {compiler.arch} with {compiler.version}")


def real_programs(
    folders: list[Path], *, per_folder: int = 12, arch: str = "auto", keep: Path | None = None
) -> None:
    """Count the real single-file CUDA programs that hipcc compiles after `migrate`, and after hipify-perl.

    A program is a .cu file with a kernel and a `main` that nvcc compiles, with the headers that it includes from its
    folder. They are taken in the order of their paths' SHA-256. The new folder keep gets the inputs and both ports.
    """
    compiler = Compiler.find(arch)
    counts: dict[str, Counter[str]] = {}
    with TemporaryDirectory() as scratch:
        for folder in folders:
            programs = islice(_programs(folder, (keep or Path(scratch)) / folder.name), per_folder)
            counts[folder.name] = Counter(fact for found in programs for fact in _port(*found, compiler))
    counts["all"] = sum(counts.values(), Counter())
    print(f"\n{compiler.version}, {compiler.arch}")
    columns = ["programs", "hipify-perl", "migrate", "of which need review", "lack a library"]
    _print_table(
        ["folder", *columns], [[name, *(str(n[key]) for key in columns)] for name, n in counts.items()]
    )


def _programs(folder: Path, work: Path) -> Iterator[tuple[File, Path]]:
    """Yield each qualifying program and its folder under `work`. It is copied with its headers into `cuda` there."""
    files = [file for file in read_tree(folder, work) if file.source.endswith(".cu") and file.text]
    for index, file in enumerate(sorted(files, key=lambda f: hashlib.sha256(f.source.encode()).digest())):
        code, place = Code(file.text or ""), work / str(index)
        inside = not any(part.source.startswith("../") for part in file.closure())
        if not (inside and code.has(r"\b__global__\b") and code.has(r"\bmain\s*\(")):
            continue
        for part in file.closure():
            (place / "cuda" / part.source).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(part.path, place / "cuda" / part.source)
        flags = ["-std=c++17", "-arch=sm_80", *(f"-I{path}" for path in file.include_folders())]
        command = ["nvcc", *flags, "-c", f"./{file.source}", "-o", "../nvcc.o"]
        if toolchain.run(command, place / "cuda", 600)[0] == 0:
            yield file, place
        else:
            shutil.rmtree(place)


def _port(program: File, place: Path, compiler: Compiler) -> list[str]:
    """Port and compile one program with both tools, and name the table's columns in which it counts."""
    shutil.copytree(place / "cuda", place / "hipify")
    parts = [part for part in program.closure() if part.text is not None]
    for part, text in zip(parts, hipify_perl([part.text or "" for part in parts]), strict=True):
        (place / "hipify" / part.source).write_bytes(text.encode(errors="surrogateescape"))
    baseline = compiler.check_file(place / "hipify", program.source, program.include_folders()).compiled
    report = fl.migrate(place / "cuda", out=place / "migrate", arch=compiler.arch)
    ours = next(file for file in report.files if file.source == program.source)
    before, after = ([f.name for f in Code(text).functions if f.kernel] for text in (ours.before, ours.after))
    compiled = ours.compiled and before == after
    errors = (str(each) for each in ours.diagnostics if each.severity != "review")
    stop = "" if compiled else next(errors, "lost a kernel")
    print(
        f"{'compiles' if baseline else 'fails':<10}{ours.state:<14}{place.parent.name}/{program.source} {stop}"
    )
    facts = {
        "programs": True,
        "hipify-perl": baseline,
        "migrate": compiled,
        "of which need review": compiled and ours.state != "compiles",
        "lack a library": "is not installed" in stop,
    }
    return [column for column, holds in facts.items() if holds]


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")
