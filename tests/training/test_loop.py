import itertools
import json
import math
import os
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from forge_lab import ForgeError, hardware
from forge_lab.data.windows import next_token_data
from forge_lab.errors import TerminatedError
from forge_lab.run_writer import RunWriter
from forge_lab.runs import Run, checkpoint_step
from forge_lab.training import CrossEntropy, checkpoints

from support import contents, losses, small_model


class Meddling(CrossEntropy):
    """Passes the loss of each training micro-batch, counted from 1, through a function."""

    def __init__(self, meddle):
        super().__init__(small_model())
        self.meddle, self.calls = meddle, itertools.count(1)

    def forward(self, input_ids, targets):
        loss = super().forward(input_ids, targets)
        changed = self.meddle(next(self.calls), loss) if self.training else None
        return loss if changed is None else changed


def test_the_log_has_every_field_and_the_loss_falls(train, data):
    result = train(max_steps=205, log_every=50, val_every=100)
    rows, validations = result.run.rows("loss"), result.run.rows("val_loss")
    assert [row["step"] for row in rows] == [50, 100, 150, 200, 205]
    assert [row["step"] for row in validations] == [0, 100, 200, 205]
    assert all(
        row[key] > 0 for row in rows for key in ("loss", "lr", "grad_norm", "tok_per_sec", "elapsed_s")
    )
    assert all(row["vram_gb"] is None and row["mfu"] is None for row in rows)
    assert validations[0]["val_loss"] == pytest.approx(math.log(400), abs=0.1)
    assert result.val_loss == validations[-1]["val_loss"] < validations[0]["val_loss"] - 0.7
    assert result.run.status()["state"] == "finished"

    text = "".join(data.tokenizer.decode(data.val[i].targets) for i in range(6))
    bits = result.val_loss * 6 * 32 / math.log(2)
    assert validations[-1]["val_bpb"] == pytest.approx(bits / len(text.replace("<|endoftext|>", "").encode()))


def test_mfu_is_the_share_of_the_cards_peak(train, monkeypatch):
    monkeypatch.setattr(hardware, "peak_bf16_tflops", lambda _: 0.001)
    row = train(max_steps=1).run.rows("loss")[0]
    flops = 6 * small_model().count_parameters() + 12 * 2 * 32 * 32
    assert row["mfu"] == pytest.approx(row["tok_per_sec"] * flops / 1e9, rel=0.01)


def test_the_status_says_when_a_step_compiles(train, monkeypatch):
    writers, seen, begin = [], [], RunWriter.begin
    monkeypatch.setattr(RunWriter, "begin", lambda self, *more: writers.append(self) or begin(self, *more))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    objective = Meddling(lambda *_: seen.append(writers[0].status["compiling"]))
    run = train(objective=objective, max_steps=2, compile=True).run
    assert seen == [True, True, False, False] and run.status()["compiling"] is False


def test_a_cpu_forks_workers_only_if_asked(train, monkeypatch):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    train("unset", max_steps=1, num_workers=None)
    assert not forks
    train("asked", max_steps=1, num_workers=1)
    assert forks


def test_workers_and_the_shape_of_micro_batches_change_nothing(train, tmp_path):
    train("plain", max_steps=8)
    train("workers", max_steps=8, num_workers=2)
    train("whole", max_steps=8, batch_size=4, grad_accum=1)
    assert losses(tmp_path / "workers") == losses(tmp_path / "plain")
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)


def test_an_interrupt_finishes_the_step_saves_and_restores_the_handler(train, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    interrupt = {"before_step": lambda step: (step == 4 and os.kill(os.getpid(), signal.SIGINT)) or {}}
    result = train(fit_with=interrupt)
    assert (result.state, result.step, checkpoint_step(result.checkpoint)) == ("stopped", 4, 4)
    assert result.run.rows("val_loss")[-1]["step"] == 4
    assert json.loads((result.checkpoint / "training_state.json").read_text())["val_loss"] == result.val_loss
    assert signal.getsignal(signal.SIGINT) is handler

    train("undisturbed", max_steps=8, schedule_steps=100_000)
    train(max_steps=8, resume=True)
    assert losses(tmp_path / "run") == losses(tmp_path / "undisturbed")


def test_an_interrupt_in_the_last_step_is_reported(train):
    late = Meddling(lambda call, _: os.kill(os.getpid(), signal.SIGINT) if call == 2 else None)
    results = train(objective=late, max_steps=1), train("undisturbed", max_steps=1)
    assert [(result.state, result.interrupted) for result in results] == [
        ("finished", True),
        ("finished", False),
    ]


def test_a_second_interrupt_does_not_wait(train):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(objective=Meddling(lambda *_: os.kill(os.getpid(), signal.SIGINT)))
    assert signal.getsignal(signal.SIGINT) is handler


def test_sigterm_saves_and_raises(train, tmp_path):
    with pytest.raises(TerminatedError, match="Step 2 is saved"):
        train(objective=Meddling(lambda call, _: os.kill(os.getpid(), signal.SIGTERM) if call == 3 else None))
    assert checkpoint_step(Run(tmp_path / "run").latest_checkpoint()) == 2


def test_a_stop_request_stops_one_start_only(train, tmp_path):
    objective = Meddling(lambda call, _: Run(tmp_path / "run").request_stop() if call == 5 else None)
    assert train(objective=objective).step == 3
    assert train(objective=objective, extra_steps=2).step == 5


def poison_gradient(loss):
    loss.register_hook(lambda gradient: gradient * math.inf)
    return loss


@pytest.mark.parametrize("poison", [lambda loss: loss + math.nan, poison_gradient])
def test_one_bad_micro_batch_drops_its_whole_update(train, poison):
    objective = Meddling(lambda call, loss: poison(loss) if call == 5 else None)
    result = train(objective=objective, max_steps=4, save_every=1, keep_last=0)
    assert result.dropped_steps == result.run.rows("loss")[-1]["dropped_steps"] == 1
    assert "NaN" not in result.run.log_path.read_text()
    state = load_file(result.checkpoint / "optimizer.safetensors")
    assert {tensor.item() for name, tensor in state.items() if name.endswith("/step")} == {3}

    before = train("before", max_steps=2).checkpoint / "model.safetensors"
    after = train("after", objective=Meddling(objective.meddle), max_steps=3).checkpoint / "model.safetensors"
    assert after.read_bytes() == before.read_bytes()


def test_bad_updates_that_persist_stop_the_run(train, tmp_path):
    with pytest.raises(ForgeError, match="step 12: 10 updates in a row"):
        train(objective=Meddling(lambda call, loss: loss * math.nan if call > 4 else None), save_every=1)
    run = Run(tmp_path / "run")
    assert (run.status()["state"], checkpoint_step(run.latest_checkpoint())) == ("failed", 2)


def test_a_short_run_that_diverges_is_not_called_finished(train):
    with pytest.raises(ForgeError, match="not finite"):
        train(max_steps=3, max_lr=1e40)


def test_a_batch_that_does_not_fit_gets_advice_and_leaves_the_folder_usable(train):
    def overflow(*_):
        raise torch.OutOfMemoryError("HIP out of memory")

    with pytest.raises(ForgeError, match=r"A batch of 8 × 32 .* batch_size 4 with grad_accum 4") as caught:
        train(objective=Meddling(overflow), batch_size=8, max_steps=1)
    assert caught.value.__context__ is None  # its traceback would keep the activations alive
    assert train(max_steps=1).step == 1


def test_a_batch_too_large_for_the_cpu_is_refused_before_it_is_tried(train, tmp_path):
    with pytest.raises(ForgeError, match="needs at least"):
        train(batch_size=10**9)
    assert not (tmp_path / "run").exists()


def test_a_workers_complaint_arrives_without_its_traceback(train, data):
    class Spoilt:
        def __getitem__(self, index):
            if index == 9:
                raise ForgeError("example 9 is spoilt")
            return data.train[index]

    with pytest.raises(ForgeError) as caught:
        train(data=replace(data, train=Spoilt()), num_workers=2)
    assert str(caught.value) == "example 9 is spoilt"


def test_an_id_outside_the_vocabulary_never_reaches_the_model(train, shards, monkeypatch):
    monkeypatch.setattr(shards, "vocab_size", 300)
    with pytest.raises(ForgeError, match="outside the vocabulary of 300"):
        train(data=next_token_data(shards, 32, seed=0))


def test_the_last_and_the_best_checkpoints_are_kept(train):
    objective = Meddling(lambda call, loss: -loss if call > 16 else None)  # learns for 8 steps, then unlearns
    run = train(objective=objective, max_steps=24, save_every=2, val_every=2, keep_last=2).run
    best = min(run.rows("val_loss"), key=lambda row: row["val_loss"])["step"]
    assert [checkpoint_step(folder) for folder in run.checkpoints()] == [best, 22, 24]


def test_the_lowest_validation_is_saved_between_two_saves_and_named(train):
    objective = Meddling(lambda call, loss: -loss if call > 16 else None)
    train(objective=objective, max_steps=16, val_every=2, keep_last=1)
    result = train(objective=objective, extra_steps=4)
    best = min(result.run.rows("val_loss"), key=lambda row: row["val_loss"])["step"]
    assert [checkpoint_step(folder) for folder in result.run.checkpoints()] == [best, 20] and best < 16
    assert str(result).endswith(f"is that of {result.run.checkpoints()[0]}")


def test_what_a_user_put_into_a_checkpoint_outlives_it(train, tmp_path):
    old = train(max_steps=1, keep_last=1).checkpoint
    (old / "model.gguf").write_text("mine")
    train(extra_steps=5)
    assert not old.exists()
    assert list(contents(tmp_path / "run" / f"from_{old.name}").values()) == [b"mine"]


def test_a_failed_save_leaves_the_last_checkpoint_whole(train, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    first = train(max_steps=2).checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", full)
        with pytest.raises(ForgeError, match="No space left"):
            train(extra_steps=2)
    assert list(first.parent.iterdir()) == [first]
    assert json.loads((train(extra_steps=2).checkpoint / "training_state.json").read_text())["step"] == 4
