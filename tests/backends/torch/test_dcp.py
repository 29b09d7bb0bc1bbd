import os
import pickle

import pytest

torch = pytest.importorskip("torch")

from trainkeel.backends.torch.dcp import DcpStore  # noqa: E402
from trainkeel.base.errors import RunError, UsageError  # noqa: E402


def make_state(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {
        "model": model,
        "adam": optimizer,
        "lr": scheduler,
        "ema": torch.rand(2),
        "seen": [seed],
    }


def test_any_mix_of_entries_comes_back(tmp_path):
    saved = make_state(0)
    saved["model"](torch.ones(3)).sum().backward()
    saved["adam"].step(), saved["lr"].step()
    assert set(DcpStore().save(saved, tmp_path)()) == set(tmp_path.iterdir())
    found = DcpStore().restore(make_state(1), tmp_path)
    assert found["seen"] == [0] and found["lr"].state_dict() == saved["lr"].state_dict()
    assert found["adam"].param_groups[0]["lr"] == pytest.approx(1e-4)

    def tensors(state):
        return [state["model"].state_dict(), state["adam"].state_dict()["state"], state["ema"]]

    torch.testing.assert_close(tensors(found), tensors(saved), rtol=0, atol=0)


def test_entries_come_back_in_the_shape_and_type_that_steps_gave_them(tmp_path):
    saved = {"mean": torch.tensor(0.25), "queue": torch.arange(3.0), "last": torch.ones(2)}
    DcpStore().save(saved | {"own": torch.ones(1)}, tmp_path)()
    own = torch.zeros(1, requires_grad=True)
    made = {"mean": torch.tensor(0), "queue": torch.zeros(0), "last": None, "own": own}
    found = DcpStore().restore(made, tmp_path)
    assert found.pop("own") is own and own.item() == 1
    torch.testing.assert_close(found, saved, rtol=0, atol=0)


def test_a_buffer_is_not_cast_in_silence(tmp_path):
    def state(mean):
        (model := torch.nn.Module()).register_buffer("mean", torch.tensor(mean))
        return {"model": model}

    DcpStore().save(state(0.25), tmp_path)()
    with pytest.raises(UsageError, match=r"model\.mean as torch\.float32"):
        DcpStore().restore(state(0), tmp_path)


def test_loading_runs_no_code_from_the_checkpoint(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    DcpStore().save(make_state(0), tmp_path)()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(RunError, match="mkdir, and was refused"):
        DcpStore().restore(make_state(1), tmp_path)
    assert not (tmp_path / "ran").exists()
