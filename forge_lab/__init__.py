"""Language-model research on AMD GPUs, NVIDIA cards and laptops.

    import forge_lab as fl

    fl.convert("my_texts", out="shards", vocab_size=4096)
    fl.pretrain(run_dir="run", data_dir="shards", max_steps=600)
    print(fl.load("run").complete("def ").text)

Each `forge-lab` command is a function of the same name here, and `forge-lab runs` is `list_runs`.
"""

# Import nothing else here. Under `python -m forge_lab` the current folder is still on the path, and may be a
# downloaded run that holds someone else's modules.
import os

# With old or unreadable firmware, RCCL needs this on gfx942 and gfx950. HIP reads it once, as it starts, so a
# rank of torchrun sets it on import.
if "LOCAL_RANK" in os.environ:
    os.environ.setdefault("HSA_NO_SCRATCH_RECLAIM", "1")

__version__ = "0.2.0"
_COMMANDS = (
    "chat convert doctor eval export generate init inspect list_runs migrate plot pretrain qat run sweep tune"
)
# The module of each public name. It is imported on first use, so that torch loads only when it is needed.
_MODULES = dict.fromkeys(_COMMANDS.split(), "api") | {
    "load": "recipes.llm",
    "LLM": "recipes.llm",
    "Lab": "lab",
    "ForgeError": "errors",
}
__all__ = ["__version__", *_MODULES]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'forge_lab' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"forge_lab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
