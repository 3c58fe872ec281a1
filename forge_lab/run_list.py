"""Summaries of the runs under a folder, which `forge-lab runs` prints and the notebooks show."""

import json
import os
import statistics
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from forge_lab.checksums import stored_code
from forge_lab.errors import ForgeError
from forge_lab.paths import user_path
from forge_lab.runs import STAGE_2_DIR, Run, goal_of, runs_under
from forge_lab.scores import Score, latest_scores, scores_in_brief
from forge_lab.storage import is_number

NOT_COMPARED = {"run_dir", "run_name", "resume", "extra_steps"}  # these name a run, or say how to start it
BOOKKEEPING = {"log_every", "save_every", "keep_last", "num_workers", "report_to"}  # these change no result
# A fingerprint that differs is shown, unless one of these shown traits accounts for it.
_EXPLAINED_BY = {
    "data": {"data_dir", "mix", "dataset", "synthetic", "model", "context"},
    "code": {"build", "loss", "reward", "optimizer", "variant", "model_class", "loss_class", "init", "model"},
    "start": {"init", "model", "teacher"},
    "lengthened_at": {"max_steps"},
}


def list_runs(folder: str | Path) -> list[dict[str, Any]]:
    """Summarise each run under a folder.

    Args:
        folder: Searched at any depth.

    Returns:
        One dict of JSON values for each run, sorted by path. `differs` holds the settings in which the run differs
            from another run of the same job and stage. A run whose files cannot be read has the state `unreadable`,
            with the reason in `error`.
    """
    folder = user_path(folder)
    if not folder.is_dir():
        raise ForgeError(f"{folder.resolve()} is not a folder. Give one that holds runs, such as work/runs.")
    return summarise(runs_under(folder))


def summarise(runs: Iterable[Run]) -> list[dict[str, Any]]:
    """Return the entries of `list_runs` for these runs."""
    entries = [_summary(run) for run in runs]
    shown = differing([traits_of(entry) for entry in entries], [entry["chosen"] for entry in entries])
    return [entry | {"differs": differs} for entry, differs in zip(entries, shown, strict=True)]


def traits_of(entry: dict[str, Any]) -> dict[str, Any]:
    """Return all that is known to bear on a run's result: its job, settings, labels in a sweep and fingerprints."""
    settings = {name: value for name, value in entry["settings"].items() if name not in NOT_COMPARED}
    return {"job": entry["job"], **entry["varied"], **settings} | entry["varied"] | entry["fingerprints"]


def main_measure(entry: dict[str, Any]) -> str:
    """Return what a run is ranked by: `val_loss` or `val_reward`. Its entry has the best value as `best_NAME`."""
    return f"val_{goal_of(entry['settings'])}"


def main_measures(entries: Iterable[dict[str, Any]]) -> list[str]:
    """Return each `main_measure` that some of these runs have."""
    return sorted(set(map(main_measure, entries))) or ["val_loss"]


def differing(traits: Sequence[dict[str, Any]], chosen: Sequence[Iterable[str]]) -> list[dict[str, Any]]:
    """Return the traits in which each run differs from another of the same job and stage.

    A trait that no run has `chosen` is left out if it follows from those shown, as `min_lr` does from `max_lr`.
    """
    peers: dict[str, list[int]] = {}
    for index, each in enumerate(traits):
        peers.setdefault(f"{each['job']} {each.get('stage')}", []).append(index)
    found: list[dict[str, Any]] = [{} for _ in traits]
    for indices in peers.values():
        spelt = [{name: repr(value) for name, value in traits[index].items()} for index in indices]
        wanted = {name for index in indices for name in chosen[index]}
        names = dict.fromkeys(name for each in spelt for name in each if name != "validation")
        shown: list[str] = []
        for name in sorted(names, key=lambda name: name not in wanted):
            causes = _EXPLAINED_BY.get(name, set() if name in wanted else set(shown) - {"seed"}) & set(shown)
            cases = {(*map(each.get, causes), each[name]) for each in spelt if name in each}
            if len(cases) > len({case[:-1] for case in cases}):
                shown.append(name)
        for index in indices:
            found[index] = {name: traits[index][name] for name in shown if name in traits[index]}
    return found


def runs_table(entries: Sequence[dict[str, Any]], folder: str | Path) -> tuple[list[str], list[list[str]]]:
    """Return a header and a row of text for each entry of `list_runs(folder)`."""
    root = user_path(folder).resolve()
    scored = any(entry["scores"] for entry in entries)
    bests = [f"best_{name}" for name in main_measures(entries)]

    def row(entry: dict[str, Any]) -> list[str]:
        place = Path(entry["path"]).relative_to(root)
        differs = (
            f"{name}={format_setting(value, root)}"
            for name, value in entry["differs"].items()
            if name != "max_steps"
        )
        return [
            str(place) if place.name == entry["name"] else f"{place} ({entry['name']})",
            entry["state"],
            f"{entry['step']:,}" + (f" / {entry['max_steps']:,}" if entry["max_steps"] else ""),
            *("-" if entry[name] is None else f"{entry[name]:.3f}" for name in bests),
            "-" if entry["tok_per_sec"] is None else f"{entry['tok_per_sec']:,.0f}",
            *([_format_scores(entry)] if scored else []),
            str(entry["error"]) if entry["state"] == "unreadable" else " ".join(differs),
        ]

    header = [
        "run",
        "state",
        "steps",
        *(name.replace("_", " ") for name in bests),
        "tokens/s",
        *["scores"] * scored,
        "settings that differ",
    ]
    return header, [row(entry) for entry in entries]


def csv_cell(value: object) -> object:
    """Return a value for a CSV file. Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def _summary(run: Run) -> dict[str, Any]:
    """Return a run's entry for `list_runs`, still without `differs`."""
    entry: dict[str, Any] = {"name": run.path.name, "path": str(run.path), "job": None, "state": "unreadable"}
    entry |= {"error": None, "step": 0, "max_steps": None, "settings": {}}
    entry |= {"chosen": [], "varied": {}, "fingerprints": {}, "scores": [], "scored_step": None}
    entry |= {"best_val_loss": None, "best_val_reward": None, "best_step": None, "tok_per_sec": None}
    try:
        entry |= _log_summary(run, validated := run.validations())
        scored_step, scores = latest_scores(run.path)
        shown = [score.to_json() for score in scores if is_number(score.value)]
        entry |= {"scores": shown, "scored_step": scored_step}
        status, record, sweep = run.status(), run.record() or _launched(run), run.sweep_entry()
        in_code = _code_choices(record)
        if (state := run.outcome_state(status, validated)) == "diverged":
            entry |= {"best_val_loss": None, "best_step": None}
        elif goal_of(record["settings"]) == "reward" and entry["best_step"]:
            entry |= {"best_val_loss": None, "best_val_reward": 0 - entry["best_val_loss"]}
        return entry | {
            "name": run.name,
            "job": record["job"],
            "state": state,
            "error": status.get("error"),
            "step": max(entry["step"], status.get("step", 0)),
            "max_steps": record["settings"].get("max_steps"),
            "settings": record["settings"] | in_code,
            "chosen": sorted({*record["chosen"], *(sweep["values"] if sweep else in_code)}),
            "varied": sweep["values"] if sweep else {},
            "fingerprints": _fingerprints(run, record, sweep),
        }
    except Exception as error:  # whatever is wrong with one run, the others are listed
        return entry | {"error": str(error) if isinstance(error, (ForgeError, OSError)) else repr(error)}


def _launched(run: Run) -> dict[str, Any]:
    """Return a stand-in for the record of a run that was launched, and is waiting or failed as it started."""
    job = run.launched_job()
    name = job.get("settings_class", "").rpartition(":")[2].removesuffix("Settings").lower()
    return {"job": name or None, "settings": job.get("settings", {}), "chosen": []}


def _fingerprints(run: Run, record: dict[str, Any], sweep: dict[str, Any] | None) -> dict[str, str]:
    """Return what no setting shows, mostly as hashes: the data, the validation, the first weights and own code."""
    found = {}
    if "data" in record:
        # Without a hash of the examples themselves, take all that decides them.
        cut_by = [
            record["settings"].get(name) for name in ("context", "objective", "block_size", "shifted_logits")
        ]
        found["data"] = _short_hash(record["data"].get("fingerprint"))
        found["validation"] = _short_hash(record.get("validation") or [record["data"], cut_by])
        found["lengthened_at"] = ",".join(map(str, record.get("lengthened_at", ()))) or "never"
    copies = sorted(path.name.removeprefix("base_") for path in run.path.glob("base_*"))
    if run.path.name == STAGE_2_DIR and record["settings"].get("init") == str(run.path.parent):
        # Each seed goes on from its own stage 1.
        first = traits_of(_summary(Run(run.path.parent))) | {"seed": None}
        found["init"] = f"stage 1 {_short_hash({name: first[name] for name in first.keys() - BOOKKEEPING})}"
    elif start := sweep["start"] if sweep else ",".join(copies):
        found["start"] = start
    if sweep:
        return found | {"code": _short_hash(sweep["code"]) if sweep["code"] else "standard"}
    with suppress(ForgeError, OSError, IndexError):  # no checkpoint, or a damaged one
        # The seed may decide a tensor's checksum.
        code = {
            name: text for name, text in stored_code(run.checkpoints()[-1]).items() if "checksum" not in name
        }
        found["code"] = _short_hash(code) if any("bytecode" in text for text in code.values()) else "standard"
    return found


def _short_hash(content: object) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def _code_choices(record: dict[str, Any]) -> dict[str, Any]:
    """Return the choices made in code (model, loss, optimizer), so that an ablation differs from its baseline."""
    model, optimizer = record.get("model") or {}, record.get("custom_optimizer") or {}
    found = {
        "model_class": model.get("class"),
        "parameters": model.get("parameters"),
        "loss_class": record.get("objective"),
        "optimizer": optimizer.get("class"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _log_summary(run: Run, validated: list[dict[str, Any]]) -> dict[str, Any]:
    """Find the last step, the best of the `validated` rows and the recent median speed."""
    validations = [(row["val_loss"], row["step"]) for row in validated if row["step"]]  # step 0 is no result
    rows = run.last_rows()
    speeds = [row["tok_per_sec"] for row in rows if is_number(row.get("tok_per_sec"))]
    best_loss, best_step = min(validations, default=(None, None))
    return {
        "step": rows[-1]["step"] if rows else 0,
        "best_val_loss": best_loss,
        "best_step": best_step,
        "tok_per_sec": statistics.median(speeds) if speeds else None,
    }


def _format_scores(entry: dict[str, Any]) -> str:
    """Format the scores of `forge-lab eval`, with their step if the run has trained further since."""
    earlier = entry["scored_step"] not in (None, entry["step"])
    brief = scores_in_brief([Score(**score) for score in entry["scores"]])
    return f"{brief} (step {entry['scored_step']:,})" if earlier else brief


def format_setting(value: object, root: Path | None = None) -> str:
    """Format a setting's value for a table or a legend. A path near the folder `root` is written relative to it."""
    if isinstance(value, float):
        return f"{value:g}"
    if root and isinstance(value, str) and value.isprintable() and (path := Path(value)).is_absolute():
        near = next(
            (up for up in (root, *list(root.parents)[:2]) if path.is_relative_to(up) and up.name), None
        )
        return os.path.relpath(path, root) if near else value
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
