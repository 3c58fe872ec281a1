"""Run on the pretend GPU under Triton's interpreter: a step and some tokens, with the default kernels."""

import sitecustomize

from forge_lab.data.examples import SyntheticExamples
from forge_lab.decoding import generate
from forge_lab.kernels import switch, timing
from forge_lab.models.ternary import pack, ternarize
from forge_lab.selfcheck import fallback
from forge_lab.settings import GenerateSettings, TrainSettings
from forge_lab.training import CrossEntropy
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.loop import Engine, make_batch

from support import small_model

timing.is_timed = lambda _: False  # PyTorch would beat every interpreted kernel
model, settings = small_model(num_hidden_layers=1, max_position_embeddings=24), TrainSettings(dtype="fp32")
engine = Engine(CrossEntropy(ternarize(model)), settings, Accelerator.choose(settings))
assert engine.update(make_batch(SyntheticExamples(400, 8, [0]), range(2)), 0.01).applied
found = generate(pack(model), [5, 6], GenerateSettings(gen_length=7)).tokens
with switch.using():
    assert found == generate(model.cpu(), [5, 6], GenerateSettings(gen_length=7)).tokens

counts = sitecustomize.device.counts
assert all(counts[name] for name in ("replays", "gemv_kernel", "matmul_kernel", "split_kernel")), counts
assert list(fallback._outcomes.values()) == [frozenset()] * 2 and not switch.failures
