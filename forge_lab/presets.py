"""What each preset chooses: the size of a notebook's work, and its default inputs.

A preset sets no rate and no schedule, so a job learns as well from a notebook as from a command.
"""

from typing import Any

Sizes = dict[str, dict[str, Any]]  # for each preset, values of a job's settings

PRETRAIN: Sizes = {
    "smoke": {
        "config": "tiny",
        "context": 64,
        "max_steps": 30,
        "batch_size": 8,
        "grad_accum": 1,
        "compile": False,
        "log_every": 2,
        "val_every": 10,
        "val_examples": 32,
    },
    "cpu": {
        "config": "tiny",
        "max_steps": 600,
        "batch_size": 4,
        "grad_accum": 1,
        "val_every": 100,
        "save_every": 200,
    },
    "gpu": {"config": "100M", "max_steps": 10_000, "batch_size": 8, "grad_accum": 8, "val_examples": 160},
}
QAT_STAGE_1: Sizes = {
    "smoke": {
        "max_steps": 30,
        "batch_size": 4,
        "grad_accum": 1,
        "log_every": 1,
        "val_examples": 16,
        "compile": False,
    },
    "cpu": {"max_steps": 300, "batch_size": 4, "grad_accum": 1, "val_every": 100},
    "gpu": {"max_steps": 3000, "batch_size": 8, "grad_accum": 8},
}
QAT_STAGE_2: Sizes = {
    "smoke": {"max_steps": 4, "log_every": 1, "compile": False},
    "cpu": {"max_steps": 60, "log_every": 2, "val_every": 20},
    "gpu": {"max_steps": 10_000},
}
TUNE: Sizes = {
    "smoke": {"max_steps": 8, "grad_accum": 2, "val_every": 4, "val_examples": 4, "compile": False},
    "cpu": {"max_steps": 100, "grad_accum": 1, "val_every": 25, "val_examples": 8},  # no time for an epoch
    "gpu": {},
}
SEEDS = {"smoke": 2, "cpu": 2, "gpu": 3}  # for each variant in a notebook's sweep
# The base for tuning. Under smoke it is notebook 04's model.
BASES = {"cpu": "HuggingFaceTB/SmolLM2-135M", "gpu": "Qwen/Qwen2.5-Coder-7B-Instruct"}

Source = tuple[str, dict[str, Any]]  # what `convert` reads, and its settings
TEXT: dict[str, Source] = {
    "smoke": ("stdlib", {"vocab_size": 1024, "max_documents": 40, "val_fraction": 0.1}),
    "cpu": ("stdlib", {"vocab_size": 4096, "val_fraction": 0.05}),
    "gpu": ("codeparrot/codeparrot-clean", {"max_documents": 400_000, "val_fraction": 0.005}),
}
INSTRUCTIONS: dict[str, Source] = {
    "smoke": ("stdlib_functions", {"max_documents": 200, "val_fraction": 0.1, "shard_tokens": 20_000}),
    "cpu": ("stdlib_functions", {"val_fraction": 0.05, "shard_tokens": 250_000}),
    "gpu": ("Open-Orca/SlimOrca", {"val_fraction": 0.005, "shard_tokens": 10_000_000}),
}
