"""Measure how much a diffusion model gains by starting from an autoregressive one.

Trains three diffusion models of one shape on the same examples for the same steps: from random weights, converted
from MODEL, and converted with shifted logits. Prints each one's validation loss, which is an upper bound on the
negative log-likelihood, before and after.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from forge_lab import ForgeError
from forge_lab.recipes.loading import model_folder
from forge_lab.recipes.pretrain import pretrain
from forge_lab.settings import PretrainSettings


def validation_losses(**values: Any) -> list[float]:
    """Train a run in a temporary folder, and return its validation losses in order."""
    with tempfile.TemporaryDirectory() as folder:
        result = pretrain(PretrainSettings(run_dir=Path(folder) / "run", objective="diffusion", **values))
        if result.state != "finished":
            raise ForgeError("Training was stopped, so there is nothing to compare.")
        return [row["val_loss"] for row in result.run.rows() if "val_loss" in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an autoregressive run, checkpoint or Hub name")
    parser.add_argument("--data_dir", type=Path, required=True, help="shards in the model's vocabulary")
    parser.add_argument("--block_size", type=int, default=4, help="0 attends everywhere")
    parser.add_argument("--max_steps", type=int, default=100)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--val_examples", type=int, default=64)
    parser.add_argument("--max_lr", type=float, default=1e-3, help="AdamW's, for all three")
    parser.add_argument("--seed", type=int, default=0)
    shared = vars(parser.parse_args())
    model, steps = shared.pop("model"), shared["max_steps"]
    shared |= {
        "recipe": "classic",
        "grad_accum": 1,
        "num_workers": 0,
        "val_every": steps,
        "save_every": steps,
    }
    shared |= {"min_lr": shared["max_lr"] / 10, "warmup_steps": steps // 10, "schedule": "wsd"}
    try:
        starts: dict[str, dict[str, Any]] = {
            "from scratch": {"config": str(model_folder(model) / "config.json")},
            "converted": {"init": model},
            "converted, shifted logits": {"init": model, "shifted_logits": True},
        }
        print(f"{'nats a token':28}{'step 0':>10}{f'step {steps}':>10}")
        for name, start in starts.items():
            first, *_, last = validation_losses(**shared, **start)
            print(f"{name:28}{first:10.3f}{last:10.3f}", flush=True)
    except ForgeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
