"""Jobs that go wrong. The tests put this folder on the path of the fresh processes."""

import signal
import time

from forge_lab.hardware import processes
from forge_lab.recipes import pretrain
from forge_lab.settings import PretrainSettings
from forge_lab.training import CrossEntropy, fit


class WithKeys(PretrainSettings):
    api_key: str = ""
    server: str = ""


def fails_before_training(settings):
    raise ValueError("<script>alert(1)</script>")


def never_begins(settings):
    print("fetching the data")
    time.sleep(600)


def hangs(settings):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    never_begins(settings)


def second_rank_fails(settings):
    def before_step(step):
        return {"share": 1 / (step + processes.rank() - 3)} if processes.rank() else {}

    data = pretrain.load_data(settings)
    fit(CrossEntropy(pretrain.build_model(settings, data)), data, settings, before_step=before_step)
