"""The drill passes sound configs, and fails planted mistakes with the right explanation."""

import re

import pytest

from tests.harness import PLAIN, backends, needs_backend, python
from tests.past.samples import indices_of
from trainkeel import UsageError
from trainkeel.drill import TRIALS, run_drill

exhaustive = pytest.mark.exhaustive
# The drill sets the cadences itself, so this leaves the tiny job's out.
ON_PLAIN = (*PLAIN[:2], "train.batch_size=32", "schedule.warmup_steps=5")
EVERY_BACKEND = [
    pytest.param(ON_PLAIN, id="plain"),
    *(
        pytest.param([f"backend={name}"], id=name, marks=[needs_backend(name), exhaustive])
        for name in ("jax", "torch")
    ),
]


def source(name, *more):
    planted = "tests.drill.planted_data"
    sets = f"data.train._target_={planted}.{name}", f"data.eval._target_={planted}.Points"
    return "data=custom", *sets, "data.num_classes=2", "train.batch_size=8", *more


def command(tmp_path, *args, code):
    (tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(tmp_path / "tmp")}
    return python("-m", "trainkeel", "drill", *args, code=code, env=env, deadline=580).output


def failure(tmp_path, trial, *overrides):
    [verdict] = run_drill(overrides, trials=[trial], folder=tmp_path)
    assert (verdict.trial, verdict.status) == (trial, "fail"), verdict
    return verdict


@pytest.mark.slow
@pytest.mark.parametrize("job", EVERY_BACKEND)
def test_the_default_config_passes_and_the_users_places_are_left_alone(tmp_path, job):
    places = f"run.dir={tmp_path}/run", f"run.remote=file://{tmp_path}/remote"
    tracker = "+logger.mine._target_=a.tracker.that.must.not.be.Built"
    output = command(tmp_path, *job, *places, tracker, code=0)
    assert re.findall(r"(?m)^(\S+) +pass ", output) == list(TRIALS)
    assert "killed while saving step 8; resumed from step 6" in output
    damaged, resumed = re.search(r"checkpoint (\d+); resumed from step (\d+)", output).groups()
    assert int(resumed) == int(damaged) - 2
    assert [path.name for path in tmp_path.iterdir()] == ["tmp"]
    assert not [*tmp_path.glob("tmp/trainkeel*")]


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("backend", backends())
def test_state_outside_the_checkpoint_is_named(tmp_path, backend):
    task = f"task._target_=tests.drill.planted_{backend}.CountsOutside"
    output = command(tmp_path, f"backend={backend}", task, "--only", "sigterm", code=1)
    assert re.search(r"sigterm +FAIL +Step 2 isn't the one .* the step differs", output)
    assert "keeps state that no checkpoint holds" in " ".join(output.split())


@pytest.mark.slow
def test_a_difference_that_shows_only_later_is_named_and_its_runs_are_kept(tmp_path):
    task = "task._target_=tests.drill.planted_data.FadesInLate"
    output = command(tmp_path, *ON_PLAIN, task, "--only", "sigterm", code=1)
    assert re.search(r"sigterm +FAIL +step 3, after resuming from 1: .* the same batch", output)
    assert "keeps state outside the checkpoint" in " ".join(output.split())
    [kept] = tmp_path.glob("tmp/trainkeel*/*")
    assert f"kept in {kept}" in output
    assert [*kept.glob("*-sigterm/run/metrics.jsonl")]


@pytest.mark.slow
def test_a_run_that_does_not_repeat_ends_the_drill(tmp_path):
    first, *rest = run_drill([*ON_PLAIN, *source("OwnNoise")], folder=tmp_path)
    assert (first.status, first.detail[:25]) == ("fail", "step 1: the batch differs")
    assert "makes a generator with no seed" in first.cause
    assert [verdict.status for verdict in rest] == ["skip"] * (len(TRIALS) - 1)


@pytest.mark.slow
@exhaustive
@needs_backend("torch")
@pytest.mark.parametrize(
    ("task", "trial", "detail", "cause"),
    [
        (
            "UnseededStep",
            "repeat",
            "step 1: model.",
            "draws from a generator with no seed",
        ),
        ("DoesNotRestore", "sigterm", "restored state, counter.count differs", "load_state_dict"),
        ("CountsPadding", "processes", "step 6: the same weights give eval/", "batch['mask']"),
    ],
)
def test_other_mistakes_in_a_task(tmp_path, task, trial, detail, cause):
    target = f"task._target_=tests.drill.planted_torch.{task}"
    verdict = failure(tmp_path, trial, "backend=torch", target)
    assert detail in verdict.detail
    assert cause in verdict.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("only", "detail"),
    [
        ("null", "refused: Step 7 isn't the one"),  # the witness sees the first step
        (indices_of(9, size=100)[-1], "step 9: 1 of the batch's 8 examples"),
    ],
)
def test_examples_that_depend_on_the_rank(tmp_path, only, detail):
    shifted = source("ShiftedByRank", f"+data.train.only={only}")
    assert detail in failure(tmp_path, "processes", *ON_PLAIN, *shifted).detail


@pytest.mark.slow
def test_each_trial_after_a_failure_is_still_tried(tmp_path):
    noisy = *ON_PLAIN, *source("OwnNoise", "+data.train.seed=0", "evaluator=none")
    trials = ["sigterm", "kill-evaluation", "read"]
    verdicts = {v.trial: v for v in run_drill(noisy, trials=trials, folder=tmp_path)}
    assert [verdicts[trial].status for trial in trials] == ["fail", "skip", "fail"]
    assert verdicts["sigterm"].detail.endswith("the data differs, in the batch's inputs")
    assert "source probably keeps state" in verdicts["sigterm"].cause


@pytest.mark.slow
@pytest.mark.parametrize("job", EVERY_BACKEND)
def test_random_kills_are_counted_by_phase(tmp_path, job):
    slower = ["+task.pause=0.02"] if job == ON_PLAIN else []
    [verdict] = run_drill([*job, *slower], trials=[], kills=2, folder=tmp_path)
    assert verdict.status == "pass", verdict
    phases = re.fullmatch(r"2 kills \((.*)\); resumed from [12] different steps", verdict.detail)[1]
    assert sum(map(int, re.findall(r"\d+", phases))) == 2
    assert "start-up" not in phases


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["trian.steps=3"], {}, "Did you mean train.steps"),
        (["-m", "seed=0,1"], {}, "Leave out -m"),
        (["checkpointer.store=null"], {}, "nothing to resume from"),
        ([], {"trials": ["sigtrem"]}, "Did you mean sigterm"),
        ([], {"trials": []}, "at least one trial"),
        ([], {"kills": -1}, "at least one trial"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, overrides, options, message):
    with pytest.raises(UsageError, match=message):
        run_drill([*ON_PLAIN, *overrides], folder=tmp_path, **options)
    assert not [*tmp_path.iterdir()]
