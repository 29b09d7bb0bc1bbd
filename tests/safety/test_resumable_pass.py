"""The loop that the evaluators share, with a subclass that lists numbers in memory."""

import pytest

from trainkeel.base.errors import Stopped
from trainkeel.cluster.peers import Peers
from trainkeel.safety.resumable_pass import EvalContext, ResumablePass

ALL = list(range(10))


class Listing(ResumablePass):
    keeps_progress = True

    def __init__(self, saves, stop_after=None, error_at=None, error=OSError, accepts=True):
        context = EvalContext(should_stop=lambda: self.batches == stop_after)
        super().__init__("numbers", Peers(), context, save_every=4, timeout=0.0)
        self.saves, self.error_at, self.error, self.accepts = saves, error_at, error, accepts
        self.total, self.stepped = [], []

    def read(self):
        for number in ALL[self.batches :]:
            if number == self.error_at:
                raise self.error
            yield number

    def step(self, batch):
        self.stepped.append(batch)
        return [batch]

    def merge(self, outputs):
        self.total = self.total + outputs

    def save(self, progress):
        self.saves.append(progress | {"total": self.total})

    def load(self):
        return self.saves[-1] if self.saves else None

    def restore(self, saved):
        if self.accepts:
            self.total = saved["total"]
        return self.accepts


@pytest.mark.parametrize(
    ("interruption", "raised", "kept"),
    [
        ({"stop_after": 6}, Stopped, 6),
        ({"error_at": 7, "error": Stopped}, Stopped, 7),
        ({"error_at": 7}, OSError, 4),
    ],
)
def test_an_interrupted_pass_continues_from_its_last_save(interruption, raised, kept):
    saves = []
    with pytest.raises(raised):
        Listing(saves, **interruption).run()
    (second := Listing(saves)).run()
    assert (second.stepped, second.total) == (ALL[kept:], ALL)


@pytest.mark.parametrize(("accepts", "stepped"), [(True, []), (False, ALL)])
def test_a_finished_pass_is_reused_unless_its_progress_is_refused(accepts, stepped):
    Listing(saves := []).run()
    assert [(s["batches"], s["finished"]) for s in saves] == [(4, False), (8, False), (10, True)]
    (second := Listing(saves, accepts=accepts)).run()
    assert (second.stepped, second.total) == (stepped, ALL)
