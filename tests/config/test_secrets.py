"""A secret from the environment reaches its target and nothing else, and may change."""

import pytest
from omegaconf import OmegaConf

from tests.harness import PLAIN, Run, needs, needs_backend, python
from tests.samples.sources import blobs
from tests.sweep.sweeping import Sweep
from trainkeel import UsageError
from trainkeel.base.faults import Fault
from trainkeel.config.compose import resolve
from trainkeel.config.keys import differences
from trainkeel.config.secrets import reveal
from trainkeel.launch.jobs import short_hash

MADE_UP = "made-up".upper()  # not spelt out, since a run saves the diff of this checkout
FIRST, SECOND = f"{MADE_UP}-1111", f"{MADE_UP}-2222"
GUARDED = (
    *(arg for arg in blobs() if "data.train" not in arg),
    "data.train._target_=tests.samples.guarded.Guarded",
    "+data.train.token='${oc.env:MY_TOKEN}'",
)


def holding(token):
    return {"MY_TOKEN": token, "SERVER_EXPECTS": token}


def assert_absent(folder, *processes):
    found = {str(p): bytes(p) + p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    assert len(found) > 5
    found |= {process.output: process.output.encode() for process in processes}
    assert [name for name, content in found.items() if MADE_UP.encode() in content] == []


@pytest.fixture
def environment(monkeypatch):
    for name, value in {"MY_TOKEN": FIRST, "PLAIN": SECOND, "LR": "0.5", "PIN_SECRET": "7"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ({"a": "${oc.env:MY_TOKEN}"}, {"a": "${oc.env:MY_TOKEN}"}),
        ({"api_key": "${oc.env:PLAIN}"}, {"api_key": "${oc.env:PLAIN}"}),
        ({"token": "${oc.env:UNSET,null}"}, {"token": "${oc.env:UNSET,null}"}),
        ({"a": "${oc.env:UNSET,${oc.env:MY_TOKEN}}"}, {"a": "${oc.env:UNSET,${oc.env:MY_TOKEN}}"}),
        ({"a": "${oc.decode:${oc.env:MY_TOKEN}}"}, {"a": "${oc.env:MY_TOKEN}"}),
        ({"a": "${oc.env:PIN_SECRET}", "b": "77"}, {"a": "${oc.env:PIN_SECRET}", "b": "77"}),
        (
            {
                "v": {"t": "${oc.env:PLAIN}"},
                "password": "${v.t}",
                "u": ["x/${password}"],
                "w": "${v}",
            },
            {"v": {"t": (p := "${oc.env:PLAIN}")}, "password": p, "u": [f"x/{p}"], "w": {"t": p}},
        ),
        (
            {
                "lr": "${oc.decode:${oc.env:LR}}",
                "eos_token": "${oc.env:LR}",
                "a": "${oc.env:PLAIN}",
            },
            {"lr": 0.5, "eos_token": "0.5", "a": SECOND},
        ),
    ],
)
def test_what_a_config_keeps(written, kept, environment):
    assert resolve(OmegaConf.create(written)) == kept
    assert reveal(kept) == OmegaConf.to_container(OmegaConf.create(written), resolve=True)


def test_what_cant_be_kept_as_a_reference_is_refused(environment):
    with pytest.raises(UsageError, match="a is computed from a secret"):
        resolve(OmegaConf.create({"a": "${oc.decode:${oc.env:PIN_SECRET}}"}))
    with pytest.raises(UsageError) as caught:
        resolve(OmegaConf.create({"a": "${oc.decode:'[${oc.env:MY_TOKEN}'}"}))
    assert FIRST not in str(caught.value)


def test_the_text_around_a_secret_is_compared_and_an_old_secret_isnt_shown():
    new = {"url": ["https://a/${oc.env:MY_TOKEN}"]}
    assert differences({"url": ["https://a/revoked"]}, new) == {}
    assert differences({"url": ["https://b/revoked"]}, new) == {"url": ("<hidden>", new["url"])}
    assert differences({"a.token": "revoked"}, {}) == {"a.token": ("<hidden>", None)}


@pytest.mark.slow
@needs("tensorboard")
def test_a_run_with_workers_a_remote_and_a_token_that_is_rotated(tmp_path):
    more = ("+data.train.url=https://host/${data.train.token}", "data.workers=1")
    more += (f"run.remote=file://{tmp_path}/remote", "logger=[tensorboard,csv]")
    run = Run(
        tmp_path / "run", *PLAIN, *GUARDED, *more, "+task.pause='${oc.decode:${oc.env:WAIT}}'"
    )
    stop = Fault("SIGTERM", "step", 22)
    said = [run.train(code=75, fault=stop, env=holding(FIRST) | {"WAIT": 0})]
    assert "Signing in with ${oc.env:MY_TOKEN}" in said[0].output
    said.append(run.train(code=2, env=holding(SECOND) | {"WAIT": 0.001}))
    assert "task.pause: 0 -> 0.001" in said[1].output and "data.train" not in said[1].output
    said.append(run.train(env=holding(SECOND) | {"WAIT": 0}))
    assert "Resuming from step 22" in said[2].output and "change" not in said[2].output
    said += [run.eval(env=holding(FIRST)), run.eval(code=2)]
    assert "Set MY_TOKEN in the environment" in said[4].output
    assert_absent(tmp_path, *said)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["data.workers=0", "data.workers=1", "cluster.processes=2"])
def test_a_failure_that_quotes_it(more, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *GUARDED, "+data.train.fail=true", more)
    process = run.train(code=1, env=holding(FIRST))
    assert "the server refused '${oc.env:MY_TOKEN}'" in run.result["error"]["message"]
    assert_absent(tmp_path, process)


@pytest.mark.slow
def test_a_run_that_saved_its_secret_continues(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *GUARDED)
    run.train(
        f"data.train.token={FIRST}", code=75, fault=Fault("SIGTERM", "step", 22), env=holding(FIRST)
    )
    assert FIRST in (run.dir / "config.yaml").read_text()
    said = [run.eval(env=holding(FIRST)), run.train(env=holding(SECOND))]
    assert "Resuming from step 22" in said[1].output
    assert MADE_UP not in said[0].output + said[1].output + (run.dir / "config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["run.dir", "run.init_from"])
def test_a_key_of_ours_cant_hold_one(key, tmp_path):
    args = (*PLAIN, f"run.dir={tmp_path}/run", f"{key}={tmp_path}/${{oc.env:MY_TOKEN}}")
    output = python("train.py", *args, code=2, env=holding(FIRST)).output
    assert "can't hold a secret" in output and FIRST not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "basic",
        pytest.param("submitit_local", marks=[needs("submitit"), pytest.mark.exhaustive]),
        pytest.param("joblib", marks=[needs("joblib"), pytest.mark.exhaustive]),
    ],
)
def test_a_sweep_keeps_its_jobs_when_the_token_changes(launcher, tmp_path):
    sweep = Sweep(tmp_path / "sweep", *PLAIN, *GUARDED, "seed=0,1", f"hydra/launcher={launcher}")
    said = [sweep.run(env=holding(token)) for token in (FIRST, SECOND)]
    assert [record["status"] for record in sweep.records.values()] == ["skipped"] * 2
    assert_absent(tmp_path, *said)


@pytest.mark.slow
def test_a_job_whose_name_came_from_the_secret_is_found(tmp_path):
    sweep = Sweep(tmp_path / "sweep", *PLAIN, *GUARDED)
    sweep.run(env=holding(FIRST))
    (record,) = sweep.records.values()
    pairs = [
        arg.replace("${oc.env:MY_TOKEN}", FIRST).partition("=")[::2] for arg in record["overrides"]
    ]
    assert FIRST in repr(pairs)
    former = (sweep.dir / record["name"]).rename(sweep.dir / f"job_{short_hash(*pairs)}")
    sweep.run(env=holding(FIRST))
    assert [run.dir for run in sweep.runs] == [former]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_drill_reads_it_again(tmp_path):
    drill = ("-m", "trainkeel", "drill", "--only", "repeat", *PLAIN, *GUARDED)
    output = python(*drill, env=holding(FIRST) | {"TMPDIR": tmp_path}).output
    assert "1 passed" in output and FIRST not in output


@pytest.mark.slow
@pytest.mark.exhaustive
@needs_backend("kauldron")
def test_an_override_of_a_kauldron_config(tmp_path):
    file = ("backend=kauldron", "backend.config=tests/backends/kauldron/sample_config.py")
    run = Run(tmp_path / "run", *file, "train.steps=2", "+backend.cfg.aux=${oc.env:MY_TOKEN}")
    said = [run.train(env=holding(token)) for token in (FIRST, SECOND)]
    assert "already finished" in said[1].output
    assert_absent(tmp_path, *said)
