"""Bringing what an earlier release stored up to date, as it is read.

Besides this file, only data/old_rules.py knows that there were older records. It rebuilds their runs' data.
"""

import math
from typing import Any, Literal

Kind = Literal["run", "log row", "checkpoint", "tokenizer", "adapter's tokenizer"]

# For each job, the settings that a run may be too old to have recorded, where it behaved unlike today's default.
_UNRECORDED: dict[str, dict[str, Any]] = {
    "pretrain": {"recipe": "classic"},
    "qat": {"distill_steps": 0},
    "sorting": {"task": "sorting"},
    "tune": {"balance_weight": 0.0, "method": "sft"},
}
_UNRECORDED_IN_ANY_JOB = {
    "muon_momentum": 0.95,
    "embedding_lr": None,
    "norm_lr": None,
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "quick_muon": False,
}


def upgrade(kind: Kind, stored: dict[str, Any], run: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return a JSON object that forge_lab stored, with what its release did not record.

    Args:
        kind: Whether it is a run.json, a row of a log, a training_state.json or a tokenizer_config.json.
        stored: The object, which is left as it is.
        run: For a row of a log, the run's upgraded record.
    """
    match kind:
        case "run":
            return _run(stored)
        case "log row" if run and "tokens" not in stored and (per_step := _tokens_per_step(run)):
            return stored | {"tokens": stored["step"] * per_step}
        case "checkpoint" if "code" not in stored:
            # Runs of that time began from another run's best checkpoint, and kept no copy of its weights.
            return stored | {"may_be_a_base": True}
        case "tokenizer":  # texts began with `bos_token` alone
            return {"whole_prefix": False} | stored
        case "adapter's tokenizer" if stored.get(
            "chat_template"
        ):  # an answer's opening was part of the prompt
            return {"train_answer_openings": False} | stored
    return stored


def _run(record: dict[str, Any]) -> dict[str, Any]:
    settings = _UNRECORDED_IN_ANY_JOB | _UNRECORDED.get(record["job"], {}) | record["settings"]
    if settings.pop("val_steps", None) or "val_examples" not in settings:  # it counted batches
        settings["val_examples"] = record["data"].get("val_examples") or 1
    if "planned" not in record:
        # Such a run keeps its schedule, however long it gets. It also passes on its settings without `resume`,
        # since the command that made it would now get other defaults, and so be refused.
        record = record | {"planned": [], "always_inherited": True}
    if record["job"] == "qat" and "distill_steps" not in record["settings"]:  # it began with AdamW's defaults
        record = record | {"always_inherited": True}
    if "chosen" not in record:
        record = record | {"chosen": [name for name in settings if name not in record["planned"]]}
    return record | {"settings": settings}


def _tokens_per_step(run: dict[str, Any]) -> int:
    """Return the number of tokens in each of a run's steps, or 0 if its examples differ in length."""
    settings = run["settings"]
    if run["job"] not in ("pretrain", "qat") or settings.get("stage") == 2:
        return 0
    return math.prod(settings.get(name) or 0 for name in ("batch_size", "grad_accum", "context"))
