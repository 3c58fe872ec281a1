import shutil
from dataclasses import replace

import pytest
import torch

from forge_lab import ForgeError
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.runs import Run
from forge_lab.training import CrossEntropy
from forge_lab.training.accelerator import Accelerator

from support import contents, edit_json, losses, small_model


@pytest.mark.parametrize("again", [{"max_steps": 20, "resume": True}, {"extra_steps": 10, "num_workers": 2}])
def test_ten_steps_and_ten_more_are_twenty(train, tmp_path, again):
    whole = train("whole", max_steps=20)
    train("halves", max_steps=10, schedule_steps=20)
    halves = train("halves", objective=CrossEntropy(small_model(seed=9)), **again)
    assert list(losses(tmp_path / "halves")) == list(range(1, 21))
    assert losses(tmp_path / "halves") == losses(tmp_path / "whole")
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (halves.checkpoint / name).read_bytes() == (whole.checkpoint / name).read_bytes()


def test_fp16_resumes_with_its_loss_scale(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Accelerator, "choose", lambda _: Accelerator(torch.device("cpu"), torch.float16, False)
    )
    checkpoint = train(max_steps=2).checkpoint
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40).state_dict()
    edit_json(checkpoint / "training_state.json", loss_scaler=scaler)
    assert train(extra_steps=12).dropped_steps == 12  # more in a row than would stop a run that diverges


def rates(result):
    return [row["lr"] for row in result.run.rows("lr")]


@pytest.mark.parametrize("longer", [{"max_steps": 40, "resume": True}, {"extra_steps": 37}])
def test_a_lengthened_run_gets_the_schedule_of_a_new_one(train, longer):
    new = train("new", max_steps=40, warmup_steps=None)
    assert rates(train(max_steps=3, warmup_steps=None)) == pytest.approx([0.01, 0.005015, 3e-5])
    assert rates(train(**longer, warmup_steps=None))[3:] == rates(new)[3:]
    assert rates(train(extra_steps=10, warmup_steps=None))[40] > 10 * rates(new)[-1]  # and once more


def test_a_schedule_that_the_user_set_stays(train):
    train(max_steps=6, schedule_steps=6)
    for _ in range(2):
        assert rates(train(extra_steps=2))[-3:] == pytest.approx([3e-5] * 3)


def test_a_run_that_pauses_before_its_end_keeps_its_schedule(train, tmp_path):
    whole, stop = train("whole", max_steps=12), Run(tmp_path / "run").request_stop
    train(max_steps=12, fit_with={"before_step": lambda step: (step == 4 and stop()) or {}})
    assert train(extra_steps=3).step == 7
    assert losses(train(extra_steps=5).run.path) == losses(whole.run.path)


def test_rows_after_the_checkpoint_are_logged_once(train, tmp_path):
    result = train(max_steps=8, save_every=4)
    expected = losses(tmp_path / "run")
    shutil.rmtree(result.checkpoint)
    with result.run.log_path.open("a") as log:
        log.write('{"step": 9, "lo')
    train(max_steps=8, resume=True)
    assert [(row["step"], row["loss"]) for row in result.run.rows("loss")] == list(expected.items())


@pytest.mark.parametrize("resume", [False, True])
def test_a_finished_run_is_loaded_and_left_alone(train, tmp_path, resume):
    trained, fresh = small_model(), small_model()
    first = train(objective=CrossEntropy(trained), max_steps=5)
    before = contents(tmp_path / "run")
    again = train(objective=CrossEntropy(fresh), max_steps=5, resume=resume)
    assert (again.state, again.step, again.val_loss) == ("finished", 5, first.val_loss)
    assert contents(tmp_path / "run") == before
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_lr": 0.02}, "max_lr: was 0.01, now 0.02"),
        ({"max_lr": 0.02, "resume": True}, "max_lr: was 0.01, now 0.02"),
        ({"batch_size": 3, "resume": True}, "grad_accum: was 4, now 6"),
        ({"max_steps": 9}, "max_steps: was 3, now 9\nSet resume"),
        ({"objective": CrossEntropy(small_model(rope_theta=5.0))}, "rope_theta: was 10000.0, now 5.0"),
    ],
)
def test_other_settings_are_refused_with_the_difference(train, tmp_path, changes, message):
    train(max_steps=3)
    before = contents(tmp_path / "run")
    with pytest.raises(ForgeError, match=message):
        train(**{"max_steps": 3} | changes)
    assert contents(tmp_path / "run") == before


def test_smaller_micro_batches_may_continue_a_run(train):
    whole = train("whole", max_steps=6)
    train(max_steps=3, schedule_steps=6)
    assert train(extra_steps=3, batch_size=1, grad_accum=4).val_loss == pytest.approx(
        whole.val_loss, rel=1e-5
    )


def test_other_data_is_refused(train, data):
    train(max_steps=1)
    with pytest.raises(ForgeError, match="trained with other data"):
        train(extra_steps=1, data=replace(data, fingerprint="other"))
    with pytest.raises(ForgeError, match="trained with another tokenizer"):
        train(extra_steps=1, data=replace(data, tokenizer=Tokenizer.train(["other"], 300)))


def test_another_programs_folder_is_not_taken_over(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "train_log.jsonl").write_text("mine")
    with pytest.raises(ForgeError, match="Choose a new run_dir"):
        train(max_steps=1)
    assert list(contents(tmp_path / "run").values()) == [b"mine"]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "training_state.json"])
def test_a_damaged_checkpoint_is_named(train, name):
    path = train(max_steps=1).checkpoint / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ForgeError, match=name):
        train(extra_steps=1)
