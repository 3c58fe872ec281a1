"""What rounding to ternary costs, how much of it training wins back, and how much smaller the layers are.

    python benchmarks/ternary.py [--preset cpu] [--work_dir work] [--seed 0]

It trains the runs of notebook 05, or reuses them, and measures on up to 2,000 validation windows.
"""

import argparse
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf

from forge_lab.models import Transformer
from forge_lab.models.ternary import pack, ternarize, ternary_layers
from forge_lab.recipes import qat
from forge_lab.recipes.export import export
from forge_lab.recipes.qat_comparison import plan_comparison
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ExportSettings, NotebookSettings, QatSettings
from forge_lab.training import CrossEntropy, validation_loss

WINDOWS = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name in ("preset", "work_dir", "seed", "device"):
        parser.add_argument(f"--{name}")
    chosen = NotebookSettings(**vars(parser.parse_args()))
    runs = plan_comparison(
        QatSettings(resume=True, seed=chosen.seed, device=chosen.device), Workspace.open(chosen)
    )
    data = qat.load_data(runs.plain)
    twin = qat.train(CrossEntropy(qat.build_twin(runs.twin, data)), data, runs.twin)
    plain, distilled = qat.qat(runs.plain), qat.qat(runs.distilled)

    load = Transformer.from_pretrained
    models = {
        "dense": load(runs.dense),
        "rounded": pack(ternarize(load(runs.dense))),
        "QAT": pack(load(plain.checkpoint)),
        "QAT with distillation": pack(load(distilled.checkpoint)),
        "dense twin": load(twin.checkpoint),
    }
    measuring = runs.plain.replace(val_examples=WINDOWS)
    loss = {name: validation_loss(model, data, measuring) for name, model in models.items()}
    print(f"{min(WINDOWS, len(data.val))} windows of {measuring.context} tokens")
    for name, value in loss.items():
        print(f"{name:24}loss {value:.4f}  perplexity {math.exp(value):.1f}")

    for goal in ("dense", "dense twin"):
        recovered = (loss["rounded"] - loss["QAT"]) / (loss["rounded"] - loss[goal])
        print(f"QAT recovers {recovered:.0%} of the way from rounded to {goal}")
    gap = math.expm1(loss["QAT with distillation"] - loss["dense twin"])
    print(f"With distillation, perplexity is {gap:+.1%} from the dense twin's")
    for layout, ratio in shrinkage(plain.checkpoint).items():
        print(f"Ternary layers as {layout} are {ratio:.2f}× smaller than bf16")


def shrinkage(checkpoint: Path) -> dict[str, float]:
    """Return how many times smaller than bf16 each format's ternary tensors are, scales included."""
    bf16 = sum(
        2 * layer.weight.numel() for layer in ternary_layers(Transformer.from_pretrained(checkpoint)).values()
    )
    with TemporaryDirectory() as scratch:
        packed = Transformer.from_pretrained(
            export(checkpoint, Path(scratch, "hf"), ExportSettings(to="hf")).path
        )
        sizes = {
            "BitNet": sum(w.nbytes for layer in ternary_layers(packed).values() for w in layer.parameters())
        }
        for kind in ("TQ2_0", "TQ1_0"):
            path = export(checkpoint, Path(scratch, kind), ExportSettings(to="gguf", gguf_type=kind)).path
            sizes[kind] = sum(t.n_bytes for t in gguf.GGUFReader(path).tensors if t.tensor_type.name == kind)
    return {layout: bf16 / size for layout, size in sizes.items()}


if __name__ == "__main__":
    main()
