# Written by scripts/write_stub.py. Do not edit.
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure
from pandas import DataFrame
from torch import nn

from forge_lab import hardware, migration
from forge_lab.data.shards import Shards
from forge_lab.decoding import Generation
from forge_lab.errors import ForgeError as ForgeError
from forge_lab.lab import Lab as Lab
from forge_lab.recipes.answers import Answers
from forge_lab.recipes.chat import Chat
from forge_lab.recipes.evaluate import Evaluation
from forge_lab.recipes.export import Export
from forge_lab.recipes.llm import LLM as LLM
from forge_lab.recipes.llm import load as load
from forge_lab.training import FitResult

__version__: str

def doctor(
    *,
    full: bool = ...,
    preset: Literal["auto", "smoke", "cpu", "gpu"] = ...,
    kfd_nodes: str | Path | None = ...,
) -> hardware.Report | dict[str, Any]:
    """Report the GPUs, what works on them, and how to fix what does not.

    Args:
        full: Also run each job and the benchmark, for up to ten minutes. The result is then the whole report as a
            dict, which is printed as it grows, and saved in the work folder.
        preset: The size of those jobs."""

def init(folder: str | Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks into a folder.

    Returns the files that were written, and those that were there already and are left as they are."""

def run(*notebooks: str | Path, **parameters: Any) -> list[Path]:
    """Execute notebooks headlessly, with parameters.

    Args:
        *notebooks: Paths, numbers such as "04", or "all".
        **parameters: Values for their parameters, such as `preset="smoke"`.

    Returns:
        The executed copies."""

def list_runs(
    folder: str | Path | None = ...,
    *,
    group: bool = ...,
    sort: str | None = ...,
    out: str | Path | None = ...,
) -> Any:
    """List the runs under a folder, with the settings in which they differ.

    Args:
        folder: Searched at any depth. By default, the work folder.
        group: Join the runs that differ only in their seed, and compare each group with the best.
        sort: `val_loss` or a score, to put the best first; or a setting's name.
        out: Also save the table in this file, which ends in .csv, .md or .tex.

    Returns:
        A dict for each run, or with `group` a DataFrame with a row for each group."""

def plot(runs: str | Path | DataFrame, *, x: str = ..., y: str = ..., out: str | Path | None = ...) -> Figure:
    """Draw a figure of the runs under a folder, with the mean and the deviation over their seeds.

    Args:
        runs: A folder, or the rows of a table that `sweep` or `list_runs` returned.
        x: `step`, `tokens` or `time` gives curves. A setting's name gives the final loss against that setting, and
            `setting` stands for the first that differs. `compute` gives it against FLOPs, with a power law.
        y: Any number in the log, such as `loss` or `val_bpb`.
        out: Also save the figure in this file, which ends in .pdf, .png or .svg."""

def convert(
    *sources: str | Path | Sequence[str | Path],
    out: str | Path,
    text_key: str | Path | None = ...,
    encoding: str | Path | None = ...,
    dataset_config: str | Path | None = ...,
    dataset_split: str | Path = ...,
    max_documents: int | None = ...,
    to: Literal["shards", "npy", "ndlist"] = ...,
    tokenizer: str | Path | None = ...,
    vocab_size: int | None = ...,
    chat_template: bool = ...,
    split_sample: str | Path | None = ...,
    val_fraction: float | None = ...,
    shard_tokens: int = ...,
    shard_name: str | Path = ...,
    seed: int = ...,
) -> Shards:
    """Turn text, instruction data or other shards into token shards.

    Args:
        *sources: Files, folders, names of data sets, `stdlib` or `stdlib_functions`; or a list of those.
        out: A new or empty folder. An interrupted conversion in it continues, and a finished one is opened."""

def inspect(
    path: str | Path,
    *,
    rows: int = ...,
    text_key: str | Path | None = ...,
    encoding: str | Path | None = ...,
    dataset_config: str | Path | None = ...,
    dataset_split: str | Path = ...,
    max_documents: int | None = ...,
) -> dict[str, Any]:
    """Check shards or text, and show what they hold.

    Args:
        path: Shards, or a file or folder of text or records.
        rows: How many documents the report includes."""

def pretrain(
    *,
    init: str | Path | LLM | nn.Module | None = ...,
    build: Callable[..., nn.Module] | None = ...,
    run_dir: str | Path | None = ...,
    run_name: str | Path | None = ...,
    resume: bool = ...,
    max_steps: int | None = ...,
    extra_steps: int | None = ...,
    batch_size: int = ...,
    grad_accum: int = ...,
    optimizer: Literal["adamw", "muon"] = ...,
    max_lr: float = ...,
    min_lr: float = ...,
    embedding_lr: float | None = ...,
    norm_lr: float | None = ...,
    adam_beta1: float = ...,
    adam_beta2: float = ...,
    quick_muon: bool = ...,
    muon_momentum: float | None = ...,
    warmup_steps: int | None = ...,
    schedule: Literal["cosine", "wsd"] = ...,
    schedule_steps: int | None = ...,
    decay_share: float = ...,
    weight_decay: float = ...,
    grad_clip: float = ...,
    grad_checkpoint: bool = ...,
    dtype: Literal["bf16", "fp16", "fp32"] = ...,
    compile: bool | None = ...,
    parallel: Literal["ddp", "fsdp"] = ...,
    num_workers: int = ...,
    log_every: int = ...,
    report_to: Literal["tensorboard", "wandb", "tensorboard,wandb", "wandb,tensorboard"] | None = ...,
    save_every: int = ...,
    keep_last: int = ...,
    val_every: int = ...,
    val_examples: int = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    config: str | Path | None = ...,
    depth: int | None = ...,
    hidden_size: int | None = ...,
    num_layers: int | None = ...,
    num_heads: int | None = ...,
    num_kv_heads: int | None = ...,
    head_dim: int | None = ...,
    mlp_size: int | None = ...,
    activation: Literal["silu", "relu2", "relu", "gelu", "gelu_pytorch_tanh"] | None = ...,
    qk_norm: bool | None = ...,
    tie_embeddings: bool | None = ...,
    fim_rate: float = ...,
    fim_spm_rate: float = ...,
    fim_split_sample: str | Path | None = ...,
    fim_fragment_rate: float = ...,
    fim_no_prefix: str | Path | None = ...,
    fim_extra_tokens: dict[Any, Any] | str | None = ...,
    teacher: str | Path | None = ...,
    distill: float = ...,
    distill_steps: int | None = ...,
    recipe: Literal["classic", "modern"] = ...,
    objective: Literal["autoregressive", "diffusion"] = ...,
    block_size: int | None = ...,
    shifted_logits: bool | None = ...,
    context: int | None = ...,
    rope_theta: float | None = ...,
    data_dir: str | Path | None = ...,
    mix: dict[Any, Any] | str | None = ...,
    tokenizer: str | Path | None = ...,
    synthetic: bool = ...,
    nproc: int = ...,
    detach: bool = ...,
) -> FitResult | None:
    """Pretrain a small language model on shards.

    Args:
        init: A run, checkpoint or pretrained model to start from, or a model in memory. By default, random weights.
        build: A function that returns a model of your own. It takes the standard model, or no argument.

    Returns:
        The result, or None while a detached run is still training."""

def qat(
    *,
    init: str | Path | LLM | nn.Module | None = ...,
    build: Callable[..., nn.Module] | None = ...,
    run_dir: str | Path | None = ...,
    run_name: str | Path | None = ...,
    resume: bool = ...,
    max_steps: int | None = ...,
    extra_steps: int | None = ...,
    batch_size: int = ...,
    grad_accum: int = ...,
    optimizer: Literal["adamw", "muon"] = ...,
    max_lr: float = ...,
    min_lr: float = ...,
    embedding_lr: float | None = ...,
    norm_lr: float | None = ...,
    adam_beta1: float = ...,
    adam_beta2: float = ...,
    quick_muon: bool = ...,
    muon_momentum: float | None = ...,
    warmup_steps: int | None = ...,
    schedule: Literal["cosine", "wsd"] = ...,
    schedule_steps: int | None = ...,
    decay_share: float = ...,
    weight_decay: float = ...,
    grad_clip: float = ...,
    grad_checkpoint: bool = ...,
    dtype: Literal["bf16", "fp16", "fp32"] = ...,
    compile: bool | None = ...,
    parallel: Literal["ddp", "fsdp"] = ...,
    num_workers: int = ...,
    log_every: int = ...,
    report_to: Literal["tensorboard", "wandb", "tensorboard,wandb", "wandb,tensorboard"] | None = ...,
    save_every: int = ...,
    keep_last: int = ...,
    val_every: int = ...,
    val_examples: int = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    config: str | Path | None = ...,
    depth: int | None = ...,
    hidden_size: int | None = ...,
    num_layers: int | None = ...,
    num_heads: int | None = ...,
    num_kv_heads: int | None = ...,
    head_dim: int | None = ...,
    mlp_size: int | None = ...,
    activation: Literal["silu", "relu2", "relu", "gelu", "gelu_pytorch_tanh"] | None = ...,
    qk_norm: bool | None = ...,
    tie_embeddings: bool | None = ...,
    stage: int = ...,
    data_dir: str | Path | None = ...,
    random_init: bool = ...,
    context: int | None = ...,
    sub_norms: bool = ...,
    lambda_steps: int | None = ...,
    distill: float = ...,
    distill_steps: int | None = ...,
    teacher: str | Path | None = ...,
    epochs: int = ...,
    nproc: int = ...,
    detach: bool = ...,
) -> FitResult | None:
    """Train a ternary model: on text (stage 1), then on instructions (stage 2).

    Args:
        init: The run, checkpoint or model to start from. Stage 2 finds stage 1 in `run_dir`.
        build: For a model of your own, the function that builds it.

    Returns:
        The result, or None while a detached run is still training."""

def tune(
    *,
    model: str | Path | LLM | nn.Module | None = ...,
    reward: str | Callable[..., Any] | Sequence[Callable[..., Any]] | None = ...,
    build: Callable[..., nn.Module] | None = ...,
    run_dir: str | Path | None = ...,
    run_name: str | Path | None = ...,
    resume: bool = ...,
    max_steps: int | None = ...,
    extra_steps: int | None = ...,
    batch_size: int = ...,
    grad_accum: int = ...,
    optimizer: Literal["adamw", "muon"] = ...,
    max_lr: float = ...,
    min_lr: float = ...,
    embedding_lr: float | None = ...,
    norm_lr: float | None = ...,
    adam_beta1: float = ...,
    adam_beta2: float = ...,
    quick_muon: bool = ...,
    muon_momentum: float | None = ...,
    warmup_steps: int | None = ...,
    schedule: Literal["cosine", "wsd"] = ...,
    schedule_steps: int | None = ...,
    decay_share: float = ...,
    weight_decay: float = ...,
    grad_clip: float = ...,
    grad_checkpoint: bool = ...,
    dtype: Literal["bf16", "fp16", "fp32"] = ...,
    compile: bool | None = ...,
    parallel: Literal["ddp", "fsdp"] = ...,
    num_workers: int = ...,
    log_every: int = ...,
    report_to: Literal["tensorboard", "wandb", "tensorboard,wandb", "wandb,tensorboard"] | None = ...,
    save_every: int = ...,
    keep_last: int = ...,
    val_every: int = ...,
    val_examples: int = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    teacher: str | Path | None = ...,
    distill: float = ...,
    distill_steps: int | None = ...,
    dataset: str | Path | None = ...,
    method: Literal["sft", "dpo", "grpo"] | None = ...,
    beta: float = ...,
    group_size: int = ...,
    gen_length: int = ...,
    temperature: float = ...,
    chat: bool = ...,
    epochs: int = ...,
    full: bool = ...,
    use_4bit: bool = ...,
    lora_rank: int = ...,
    lora_alpha: int = ...,
    lora_dropout: float = ...,
    lora_targets: str | Path = ...,
    balance_weight: float | None = ...,
    context: int | None = ...,
    chat_template: bool = ...,
    val_fraction: float = ...,
    trust_remote_code: bool = ...,
    nproc: int = ...,
    detach: bool = ...,
) -> FitResult | None:
    """Tune a LoRA adapter, or every weight: on instructions, on preference pairs (DPO) or by a reward (GRPO).

    Args:
        model: The base: a causal model's name or folder, a run, or a model in memory. By default, one that fits
            the machine.
        reward: A function that scores sampled answers, and is called as in TRL; several, which are added up; or
            `FILE.py:FUNCTION`.
        build: For a model of your own, the function that builds it.

    Returns:
        The result, or None while a detached run is still training."""

def sweep(
    job: str | Callable[..., Any], *, run_dir: str | Path, vary: Mapping[str, Iterable[Any]], **flags: Any
) -> DataFrame:
    """Train a run for each combination of values, and compare them over their seeds.

    Every run is checked before the first starts. They share out the GPUs, and one that fails does not stop the
    others. Calling this again resumes what is unfinished, and adds what is new.

    Args:
        job: `pretrain`, `qat` or `tune`.
        run_dir: The sweep's folder. Each run gets one in it, named for its values.
        vary: For each setting, a list of values, or a dict of names and values. `build` takes functions that return
            a model, `loss` subclasses of `CrossEntropy`, and `optimizer` also functions from the model to an
            optimizer. There, None is the standard one.
        **flags: The job's other keywords, with `nproc` for each run, and `detach`.

    Returns:
        The table of `list_runs(run_dir, group=True)`."""

def export(
    model: str | Path,
    *,
    out: str | Path,
    to: Literal["hf", "gguf"] = ...,
    gguf_type: Literal["TQ2_0", "TQ1_0", "Q8_0", "F16"] | None = ...,
    trust_remote_code: bool = ...,
) -> Export:
    """Write a trained model for transformers or llama.cpp, and check what was written.

    Args:
        model: A run directory, a checkpoint, or a model's folder.
        out: A new folder, or a new file."""

def generate(
    model: str | Path | LLM | nn.Module,
    prompt: str | None = ...,
    *,
    prompt_ids: Sequence[int] | None = ...,
    dataset: str | Path | None = ...,
    out: str | Path | None = ...,
    suffix: str | None = ...,
    input: str | None = ...,
    stop: str | Sequence[str] = ...,
    build: Callable[..., nn.Module] | None = ...,
    trust_remote_code: bool = ...,
    gen_length: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    chat: bool = ...,
    block_length: int = ...,
    steps: int | None = ...,
    remasking: Literal["low_confidence", "random"] = ...,
    cfg_scale: float = ...,
    threshold: float | None = ...,
    factor: float | None = ...,
    block_size: int | None = ...,
    open_blocks: int = ...,
    open_at: float = ...,
    cache: Literal["exact", "none", "prefix", "dual"] = ...,
    lookup: bool = ...,
    graph: bool = ...,
    compile: bool | None = ...,
    samples: int = ...,
    batch_size: int | None = ...,
) -> Generation | Answers:
    """Continue a prompt with a trained model, fill in text before a suffix, or answer a data set's prompts.

    For one prompt, this is `load(model).complete(prompt)`, which describe the other arguments.

    Args:
        prompt_ids: Take the place of `prompt`.
        dataset: Takes its place too: a file, folder or data set with a prompt in each row.
        out: The .jsonl file for those rows and their answers. One that was interrupted is continued."""

def eval(
    model: str | Path | LLM | nn.Module,
    *,
    build: Callable[..., nn.Module] | None = ...,
    gen_length: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    chat: bool = ...,
    block_length: int = ...,
    steps: int | None = ...,
    remasking: Literal["low_confidence", "random"] = ...,
    cfg_scale: float = ...,
    threshold: float | None = ...,
    factor: float | None = ...,
    block_size: int | None = ...,
    open_blocks: int = ...,
    open_at: float = ...,
    cache: Literal["exact", "none", "prefix", "dual"] = ...,
    lookup: bool = ...,
    graph: bool = ...,
    compile: bool | None = ...,
    tasks: str | Path | None = ...,
    include_path: str | Path | None = ...,
    num_fewshot: int | None = ...,
    code: str | Path | None = ...,
    run_code: bool = ...,
    limit: int | None = ...,
    data_dir: str | Path | None = ...,
    split: Literal["val", "train", "all"] | None = ...,
    context: int | None = ...,
    batch_size: int = ...,
    draws: int = ...,
    samples: int = ...,
    time_limit: int = ...,
    memory_limit: int = ...,
    trust_remote_code: bool = ...,
) -> Evaluation:
    """Score a model on shards, on code, or on tasks of lm-evaluation-harness.

    With none of `data_dir`, `code` and `tasks`, a run is scored on what it held out.

    Args:
        model: Anything that `load` takes. If it names a run, the scores are also stored there.
        build: For a model of your own, the function that builds it."""

def chat(
    model: str | Path | LLM | nn.Module,
    *,
    build: Callable[..., nn.Module] | None = ...,
    trust_remote_code: bool = ...,
    gen_length: int = ...,
    temperature: float = ...,
    top_p: float = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    chat: bool = ...,
    block_length: int = ...,
    steps: int | None = ...,
    remasking: Literal["low_confidence", "random"] = ...,
    cfg_scale: float = ...,
    threshold: float | None = ...,
    factor: float | None = ...,
    block_size: int | None = ...,
    open_blocks: int = ...,
    open_at: float = ...,
    cache: Literal["exact", "none", "prefix", "dual"] = ...,
    lookup: bool = ...,
    graph: bool = ...,
    compile: bool | None = ...,
    system: str | Path | None = ...,
) -> Chat:
    """Hold a conversation with a model.

    This is `load(model).chat()`. The result's `send(message)` returns each answer."""

def migrate(
    source: str | Path,
    *,
    out: str | Path,
    arch: str | Path = ...,
    include_dirs: Sequence[str | Path] | str = ...,
    defines: Sequence[str | Path] | str = ...,
    strict: bool = ...,
    build: bool = ...,
    build_target: str | Path | None = ...,
    run_programs: bool = ...,
    run_args: str | Path = ...,
    run_seconds: float = ...,
    adapter: str | Path | None = ...,
    endpoint: str | Path | None = ...,
    endpoint_model: str | Path | None = ...,
    endpoint_seconds: float = ...,
    repair_tries: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
) -> migration.Report:
    """Port a CUDA file or tree to ROCm, and check it with hipcc.

    Args:
        source: A file, or a folder with all that is under it.
        out: A new or empty folder for the port."""
