"""Python imports this as it starts, under `pretend_gpu.environment`."""

import atexit
import json
import os
from pathlib import Path

import pretend_gpu

pretending = pretend_gpu.installed()
device = pretending.__enter__()


@atexit.register
def keep_counts():
    path = Path(os.environ["PRETEND_GPU_RECORDS"], f"{os.getpid()}.json")
    path.write_text(json.dumps(device.counts))
    pretending.__exit__(None, None, None)
