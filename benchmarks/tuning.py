"""Useful tokens a second in LoRA tuning, beside transformers' Trainer with fixed and with dynamic padding.

python benchmarks/tuning.py [--model NAME] [--steps 2] [--padded_steps 1] [--no_onednn]

All three get the same model, adapter, precision and examples in each step, and none is compiled. A useful
token is one that is not padding. Only the steps are timed. On a GPU, add `--steps 40 --padded_steps 40 --warm_up 5`.
"""

import argparse
import math
import random
import sys
import tempfile
import time
from typing import Any, NamedTuple

import torch

from forge_lab.data.examples import IGNORE, Example
from forge_lab.models.causal import quietly
from forge_lab.models.lora import LoraModel
from forge_lab.recipes import tune
from forge_lab.settings import TuneSettings
from forge_lab.training import fit
from forge_lab.training.accelerator import Accelerator

# The first step's loss is the base's. Later ones differ a little, since each draws its own dropout.
FIRST_TOLERANCE, LATER_TOLERANCE = {torch.float32: 1e-4}, 1e-2


class Step(NamedTuple):
    seconds: float
    loss: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dataset", help="by default the kit's pairs")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--padded_steps", type=int, default=1, help="the first so many; they are slow")
    parser.add_argument("--warm_up", type=int, default=0, help="first steps that are not timed")
    parser.add_argument("--no_onednn", action="store_true", help="give ours the Trainer's CPU matmul library")
    arguments = parser.parse_args()
    torch.backends.mkldnn.enabled = not arguments.no_onednn
    with tempfile.TemporaryDirectory() as folder:
        given = {"model": arguments.model, "dataset": arguments.dataset, "max_steps": arguments.steps}
        fixed = {"compile": False, "warmup_steps": 0, "max_lr": 2e-4, "min_lr": 2e-4, "val_examples": 2}
        fixed |= {"lora_targets": "attention", "lora_dropout": 0.05, "grad_accum": 8}
        settings = tune.resolve(TuneSettings(run_dir=folder, **given, **fixed))
        data, size = tune.load_data(settings), settings.examples_per_step
        settings, model = tune.schedule(settings, data), tune.build_model(settings, data)
        # The Trainer's sampler leaves a step's examples in a random order.
        steps = [
            random.Random(step).sample([data.train[step * size + place] for place in range(size)], size)
            for step in range(arguments.steps)
        ]
        useful = [sum(len(example.input_ids) for example in step) for step in steps]
        rows = fit(tune.AnswerLoss(model), data, settings).run.rows("loss")
        ours = [
            Step(count / row["tok_per_sec"], row["loss"]) for count, row in zip(useful, rows, strict=True)
        ]
        theirs = {
            "Trainer, dynamic padding": trainer(model, settings, steps, None),
            f"Trainer, padded to {settings.context}": trainer(
                model, settings, steps[: arguments.padded_steps], settings.context
            ),
        }

    def rate(timed: list[Step]) -> float:
        return sum(useful[arguments.warm_up : len(timed)]) / sum(
            s.seconds for s in timed[arguments.warm_up :]
        )

    accelerator = Accelerator.choose(settings)
    print(
        f"{arguments.model} on {accelerator}, {torch.get_num_threads()} threads; steps of {settings.batch_size} × "
        f"{settings.grad_accum} examples, of {sum(useful) / size / len(steps):.0f} tokens on average"
    )
    print(f"{'':<26}{'useful tokens/s':>16}{'ours, same steps':>18}  losses")
    for name, timed in {"ours": ours, **theirs}.items():
        losses = " ".join(f"{step.loss:.4f}" for step in timed[:4])
        print(f"{name:<26}{rate(timed):>16.1f}{rate(ours[: len(timed)]) / rate(timed):>17.2f}×  {losses}")
    for name, timed in theirs.items():
        for number, (one, other) in enumerate(zip(ours, timed, strict=False)):
            tolerance = LATER_TOLERANCE if number else FIRST_TOLERANCE.get(accelerator.dtype, LATER_TOLERANCE)
            if not math.isclose(one.loss, other.loss, rel_tol=tolerance):
                sys.exit(f"In step {number + 1} our loss is {one.loss}, and that of {name} {other.loss}.")


def trainer(
    ours: LoraModel, settings: TuneSettings, steps: list[list[Example]], width: int | None
) -> list[Step]:
    """Train with transformers and PEFT alone, with no loss on prompts and padding. Return each step's result."""
    from peft import get_peft_model
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        DataCollatorForSeq2Seq,
        PrinterCallback,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    accelerator, seconds = Accelerator.choose(settings), []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.monotonic()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if accelerator.device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.monotonic() - self.began)

    class InOrder(Trainer):
        def _get_train_sampler(self, *_: Any) -> torch.utils.data.Sampler:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    with quietly():
        tokenizer = AutoTokenizer.from_pretrained(ours.base.folder, padding_side="right")
        tokenizer.pad_token = tokenizer.eos_token
        network = AutoModelForCausalLM.from_pretrained(
            ours.base.folder, dtype=accelerator.dtype, use_kernels=False
        )
        network.config.use_cache = False
        torch.manual_seed(settings.seed)
        running = InOrder(
            model=get_peft_model(network, ours.network.peft_config["default"]),
            args=TrainingArguments(
                output_dir=str(settings.run_dir / "trainer"),
                max_steps=len(steps),
                per_device_train_batch_size=settings.batch_size,
                gradient_accumulation_steps=settings.grad_accum,
                learning_rate=settings.max_lr,
                lr_scheduler_type="constant",
                adam_beta2=0.95,
                weight_decay=settings.weight_decay,
                bf16=accelerator.dtype == torch.bfloat16,
                use_cpu=accelerator.device.type == "cpu",
                logging_steps=1,
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
            ),
            train_dataset=[
                {"input_ids": [*ids.tolist(), int(targets[-1])], "labels": [IGNORE, *targets.tolist()]}
                for step in steps
                for ids, targets, _ in step
            ],
            data_collator=DataCollatorForSeq2Seq(
                tokenizer, padding="max_length" if width else "longest", max_length=width
            ),
            callbacks=[Clock()],
        )
        running.remove_callback(PrinterCallback)
        running.train()
    losses = [row["loss"] for row in running.state.log_history if "loss" in row]
    return [Step(*pair) for pair in zip(seconds, losses, strict=True)]


if __name__ == "__main__":
    main()
