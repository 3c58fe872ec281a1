"""Our adapter beside lm-evaluation-harness's `hf` model: the same tasks, weights, precision and batch size.

python benchmarks/evaluation.py TASKS [--model HuggingFaceTB/SmolLM2-135M] [--include_path DIR] [--limit N]
"""

import argparse
import statistics
import time

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from forge_lab.evaluation import Scorer
from forge_lab.evaluation.harness import HarnessModel
from forge_lab.recipes.loading import load_model
from forge_lab.settings import EvalSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--include_path")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model, tokenizer = load_model(arguments.model)
    weight, size = next(model.parameters()), arguments.batch_size
    models = {
        "ours": HarnessModel(Scorer(model, tokenizer, EvalSettings(batch_size=size))),
        "hf": HFLM(arguments.model, device=str(weight.device), dtype=weight.dtype, batch_size=size),
    }
    clock = time.process_time if weight.device.type == "cpu" else time.perf_counter
    manager = TaskManager(include_path=arguments.include_path, include_defaults=not arguments.include_path)
    for task in arguments.tasks.split(","):
        loaded, results, ratios = manager.load([task]), {}, []
        for _ in range(arguments.repeats):
            seconds = {}
            for name, each in models.items():
                start = clock()
                output = lm_eval.evaluate(each, loaded, limit=arguments.limit, bootstrap_iters=0)
                seconds[name], results[name] = clock() - start, output["results"][task]
            ratios.append(seconds["ours"] / seconds["hf"])
        print(
            f"{task}: {statistics.median(ratios):.2f} of hf's time ({min(ratios):.2f} to {max(ratios):.2f})"
        )
        for metric, value in results["ours"].items():
            if "," in metric and isinstance(value, float):
                print(f"  {metric}: {value:.7g}, and {results['hf'][metric]:.7g} from hf")


if __name__ == "__main__":
    main()
