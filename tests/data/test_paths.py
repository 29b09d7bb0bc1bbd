from trainkeel.launch.jobs import train_arguments
from trainkeel.run.changes import check_changes


def test_an_eval_path_is_taken_as_typed():
    assert train_arguments(["data.eval_path=Données (1)"]) == ["data.eval_path='Données (1)'"]


def test_eval_files_may_move(tmp_path):
    record = {"sets": {"eval": {"examples": 3, "fingerprint": "abc"}}}
    before, after = (({"data": {"eval_path": path}}, record) for path in ("a.csv", "b.csv"))
    assert check_changes(before, after, [], decays=False, data_folder=tmp_path) == []
