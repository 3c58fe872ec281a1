"""What several test modules share."""

import json
import os
import socket
import subprocess
import symtable
import sys
import time
from pathlib import Path

import torch

from forge_lab.models import ModelConfig, Transformer
from forge_lab.runs import Run
from forge_lab.settings.base import LISTS

COMMAND = [sys.executable, "-m", "forge_lab"]
SHARDS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # an older torch has FSDP2 for GPUs only


def small_model(seed=0, **changes):
    shape = {
        "vocab_size": 400,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32,
    }
    return Transformer(ModelConfig(**shape | changes), seed=seed)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def texts_of(shards, split=None):
    return [shards.tokenizer.decode(row.input_ids[:-1].tolist()) for row in shards.rows(split)]


def contents(folder):
    """Every file under a folder, to show that nothing was harmed."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def losses(run_dir):
    return {row["step"]: row["loss"] for row in Run(run_dir).rows("loss")}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def overriding(words):
    """Return a command's words as text, with only the last of each repeated setting. Tests vary a base command so."""
    groups = []
    for word in map(str, words):
        groups.append([word]) if word.startswith("-") or not groups else groups[-1].append(word)
    names = [group[0].partition("=")[0] for group in groups]
    return [
        word
        for place, (name, group) in enumerate(zip(names, groups, strict=True))
        if name[2:] in (*LISTS, "stop") or name[:2] != "--" or name not in names[place + 1 :]
        for word in group
    ]


class _Process(subprocess.Popen):
    def __exit__(self, *error):
        self.kill()  # or a test that fails would wait for ever for an endless run
        return super().__exit__(*error)


def start(*arguments, command=COMMAND, **options):
    """The command in a process group of its own, as a shell would start it."""
    return _Process(
        [*command, *overriding(arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def output_and_slow_imports(*arguments):
    """Run the command in a new process, and return its lines of output. The last is the set of its slow imports."""
    script = """
import sys
import torch.utils.checkpoint  # imports sympy in torch 2.6

before = set(sys.modules)
from forge_lab.cli import main

assert not main(sys.argv[1:])
print(sys.modules.keys() & {"numba", "sympy", "torch._dynamo", "transformers"} - before)
"""
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).splitlines()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*arguments, per_node=2, nodes=1, node=0, port=None):
    """One machine's part of a job whose processes meet on loopback."""
    where = ["--master_addr", "127.0.0.1", "--master_port", port or free_port()]
    shape = ["--nproc_per_node", per_node, "--nnodes", nodes, "--node_rank", node]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return start(*where, *shape, *arguments, command=launcher, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def wait_until(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def outputs(notebook_path):
    return [
        output
        for cell in json.loads(notebook_path.read_text())["cells"]
        for output in cell.get("outputs", [])
    ]


def global_names(cells):
    """The variables, functions and imports that a notebook's code cells define."""
    symbols = symtable.symtable("\n".join(cell.source for cell in cells), "cells", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def rows_of(shards, split=None):
    return [(row.input_ids.tolist(), row.labels_or_ids().tolist()) for row in shards.rows(split)]
