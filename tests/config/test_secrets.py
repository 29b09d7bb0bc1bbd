"""A secret, typed or from the environment, reaches its target and nothing else, and may change."""

import json
import logging
import os
import shutil
import subprocess

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from tests.harness import PLAIN, ROOT, Run, needs, needs_backend, python
from tests.samples.plain import Softmax
from tests.samples.sources import blobs
from tests.sweep.sweeping import Sweep
from trainkeel import UsageError
from trainkeel.base import secrecy
from trainkeel.base.errors import describe
from trainkeel.base.faults import Fault
from trainkeel.base.files import to_json
from trainkeel.base.secrecy import scrub
from trainkeel.config.compose import resolve, store_typed_secrets
from trainkeel.config.keys import differences
from trainkeel.config.secrets import reveal, store_secrets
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


@pytest.fixture(autouse=True)
def _secrets_end_with_their_test(monkeypatch):
    monkeypatch.setattr(secrecy, "_known", {})
    secrecy._pattern.cache_clear()
    before = set(os.environ)
    yield
    secrecy._pattern.cache_clear()
    for name in set(os.environ) - before:
        if name.startswith("TRAINKEEL_"):
            del os.environ[name]


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    monkeypatch.setenv("DATABASE", "db://me:pw@host/x")
    for name, value in {"MY_TOKEN": FIRST, "PLAIN": SECOND, "LR": "0.5", "PIN_SECRET": "7"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ({"a": "${oc.env:MY_TOKEN}"}, {"a": "${oc.env:MY_TOKEN}"}),
        ({"api_key": "${oc.env:PLAIN}"}, {"api_key": "${oc.env:PLAIN}"}),
        ({"token": "${oc.env:UNSET,null}"}, {"token": "${oc.env:UNSET,null}"}),
        ({"a": "${oc.env:UNSET,${oc.env:MY_TOKEN}}"}, {"a": "${oc.env:UNSET,${oc.env:MY_TOKEN}}"}),
        ({"a": "${oc.decode:${oc.env:PIN_SECRET}}"}, {"a": "${oc.decode:${oc.env:PIN_SECRET}}"}),
        ({"a": "${oc.env:DATABASE}"}, {"a": "${oc.env:DATABASE}"}),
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
    with pytest.raises(UsageError, match=r"a\.0 is computed from a secret"):
        resolve(OmegaConf.create({"a": "${oc.decode:'[${oc.env:PIN_SECRET}]'}"}))
    with pytest.raises(UsageError, match="password is a secret, and gets its value"):
        resolve(OmegaConf.create({"a": "abc", "password": "${a}"}))
    with pytest.raises(UsageError, match="To sweep secrets"):
        store_typed_secrets(["+data.token=abc,'def'"])
    with pytest.raises(UsageError) as caught:
        resolve(OmegaConf.create({"a": "${oc.decode:'[${oc.env:MY_TOKEN}'}"}))
    assert FIRST not in str(caught.value)


def test_the_text_around_a_secret_is_compared():
    new = {"url": ["https://a/${oc.env:MY_TOKEN}"]}
    assert differences({"url": ["https://a/revoked"]}, new) == {}
    assert "url" in differences({"url": ["https://b/revoked"]}, new)


def test_a_typed_value_under_a_vague_name_is_compared(monkeypatch):
    def changed(key, old, new):
        return bool(differences(*({key: store_secrets({key: v}, "")[key]} for v in (old, new))))

    assert changed("data.key", "9f8e7d6c", "9f8e7d6d") and changed("data.key", "images", "9f8e7d6c")
    assert not changed("data.key", "9f8e7d6c", "9f8e7d6c")
    assert not changed("data.key", "9f8e7d6c", "${oc.env:MY_KEY}")
    assert not changed("data.api_key", "9f8e7d6c", "9f8e7d6d")
    reference = store_secrets({"key": "9f8e7d6c"}, "")["key"]
    monkeypatch.setenv(reference.removeprefix("${oc.env:").removesuffix("}"), "9f8e7d6d")
    with pytest.raises(UsageError, match="isn't what the run had"):
        reveal(reference)


@pytest.mark.slow
def test_a_resume_refuses_another_hash_and_saves_neither(tmp_path):
    task = f"task._target_={__name__}.keyed"
    run, first, second = Run(tmp_path / "run", *PLAIN, task), *(f"{MADE_UP}x9y{n}z" for n in "12")
    said = [run.train(f"+task.key={first}", code=75, fault=Fault("SIGTERM", "step", 3))]
    said += [run.train(f"+task.key={second}", code=2), run.train(f"+task.key={first}")]
    assert "run.allow_changes=[task.key]" in said[1].output
    assert_absent(tmp_path, *said)


def keyed(setup, key):
    return Softmax(setup)


@pytest.mark.parametrize(
    ("typed", "secret"),
    [
        ("+a.token=abc", "abc"),
        ("a.password=4711", "4711"),
        ("a.password='4711'", "4711"),
        (r"a.apiKey='it\'s mine'", "mine"),
        ("a.key=Zq7xK9", "Zq7xK9"),
        ("+a={user:me,db_password:abc,tries:3,note:'x y'}", "abc"),
        ("a.headers.Authorization='Bearer abc'", "abc"),
        ("a.url=s3://me:p/w@bucket/x", "p/w"),
        ("a.urls=['https://host/x?n=1&X-Amz-Signature=9f8e7d6c5b','${oc.env:LR}']", "9f8e7d6c5b"),
        (f"a.url=https://host/{FIRST}/x", FIRST),
        ("a.args=[-p,hunter2]", "hunter2"),
        ("a.password=${oc.env:UNSET,abc}", "abc"),
    ],
)
def test_a_typed_secret_becomes_a_reference_to_the_same_value(typed, secret, environment):
    def value(arg):
        parsed = OverridesParser.create().parse_override(arg).value()
        return OmegaConf.to_container(OmegaConf.create([parsed]), resolve=True)

    (stored,) = store_typed_secrets([typed])
    assert secret not in stored and value(stored) == value(typed)
    assert secret not in scrub(f"It said {value(typed)}.")


def test_settings_are_not_taken_for_secrets(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "images")
    settings = [
        "a.key=images",
        "a.key=layer1.conv_2",
        "a.image_token='<|image_pad|>'",
        "auth=basic",
    ]
    settings += ["a.eos_token=END", "a.token=50256", "a.use_token=true", "a.secret_bits=32"]
    settings += ["a.path=hf://org/set@main", "a.url=http://host:80/a@b?page=2", "a.key=x,y"]
    assert store_typed_secrets(settings) == settings
    text = "loss_per_token=0.123456789 token = tokens[0]; f(password=password, key=step0042ab)"
    assert scrub(text) == text
    assert scrub("f(password='abc', token='the')") == "f(password='<hidden>', token='the')"


@pytest.mark.parametrize("secret", ["7", "1234", "cat", "finished", "Zq7xK", 'a "b" c/d', FIRST])
def test_a_secret_of_any_length_is_hidden_and_records_stay_whole(secret, monkeypatch):
    monkeypatch.setenv("ANY_NAME", secret)
    reveal("${oc.env:ANY_NAME}")
    said = describe(OSError(f"{secret} was refused: {secret!r}, {json.dumps(secret)}."))
    assert said.count("${oc.env:ANY_NAME}") == 3 and scrub(said) == said
    assert secret not in scrub(f"db://me:{secret}@host")
    innocent = "7/40 0.7 17 0.1234 1234.5 a1234f category unfinished"
    assert scrub(innocent) == innocent
    record = {"status": "finished", "step": 1234, "best": 7, "classes": ["cat", "7", "1234"]}
    assert json.loads(to_json(record)) == record
    assert (FIRST in to_json({"url": FIRST})) == (secret != FIRST)


@pytest.mark.slow
@needs("tensorboard", "matplotlib")
def test_typed_secrets_are_in_no_file_diff_report_or_print(tmp_path):
    project, out = tmp_path / "project", tmp_path / "out"
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, project / name)
    shutil.copy(ROOT / "train.py", project)
    (project / "env.sh").write_text(f"export OLD_PASSWORD={MADE_UP}\n")
    git = "git init -q && git add env.sh && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(git, shell=True, cwd=project, check=True)
    (project / "env.sh").write_text(f"sign-in {FIRST}\n")
    (project / "conf/local").mkdir(exist_ok=True)
    (project / "conf/local/default.yaml").write_text(
        f"# @package _global_\nvars:\n  api_key: {SECOND}\n"
        "  typed: ${hydra:job.override_dirname}\n  copy: ${vars.typed}"
    )
    args = (*PLAIN, *GUARDED[:-1], f"+data.train.token={FIRST}", "logger=[csv,tensorboard]")
    args += (f"run.dir={out}/run", f"run.remote={out}/remote")
    env = {"SERVER_EXPECTS": FIRST} | Fault("SIGTERM", "step", 3).environment()
    said = [python(project / "train.py", *args, code=75, env=env)]
    said.append(python("-m", "trainkeel", "report", out / "run"))
    assert "Using ${oc.env:TRAINKEEL_SECRET_DATA_TRAIN_TOKEN}" in said[0].output
    assert "+sign-in ${oc.env:" in (out / "run/attempts/1.diff").read_text()
    assert_absent(out, *said)


def test_a_printed_config_has_references():
    args = ("+vars.a=${oc.env:PLAIN}", "+vars.token=${vars.a}", f"+vars.password={SECOND}")
    env = {"PLAIN": "abc"}
    output = python("train.py", *PLAIN, *args, "--cfg", "job", "--resolve", env=env).output
    assert "token: ${oc.env:PLAIN}" in output and "abc" not in output and MADE_UP not in output


def test_a_librarys_log_loses_its_colors_and_shows_other_codes_as_text():
    fields = "library", logging.INFO, "", 0, "\x1b[1mbold\x1b[0m\x1b[2J", (), None
    assert secrecy._filtered_record(logging.LogRecord, *fields).getMessage() == r"bold\x1b[2J"


@pytest.mark.slow
def test_control_characters_in_data_are_shown_as_text(tmp_path):
    rows = "".join(f"0.{i},cat\n1.{i},\x1b[2J\x9bdog\n" for i in range(20))
    (tmp_path / "t.csv").write_text(f"x,label\n{rows}")
    run = Run(tmp_path / "run", *PLAIN, "data=table", f"data.path={tmp_path}/t.csv")
    output = run.train("train.steps=6").output
    assert r"\x1b[2J\x9bdog" in output and "\x1b" not in output + run.log()
    assert "\x1b" not in describe(KeyError("\x1b")) + str(UsageError("\x1b"))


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
@pytest.mark.parametrize("more", ["data.workers=1", "cluster.processes=2"])
def test_a_failure_that_quotes_it(more, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *GUARDED, "+data.train.fail=true", more)
    process = run.train(code=1, env=holding(FIRST))
    assert "the server refused '${oc.env:MY_TOKEN}'" in run.result["error"]["message"]
    assert_absent(tmp_path, process)


@pytest.mark.slow
def test_a_run_that_saved_its_secret_continues(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *GUARDED)
    run.train(code=75, fault=Fault("SIGTERM", "step", 22), env=holding(FIRST))
    saved = run.dir / "config.yaml"
    saved.write_text(saved.read_text().replace("\\${oc.env:MY_TOKEN}", FIRST))
    assert FIRST in saved.read_text()
    said = [run.eval(env={"SERVER_EXPECTS": FIRST}), run.train(env=holding(SECOND))]
    assert "Resuming from step 22" in said[1].output
    assert MADE_UP not in said[0].output + said[1].output + (run.dir / "config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["run.dir", "hydra.sweep.dir"])
def test_a_key_of_ours_cant_hold_one(key, tmp_path):
    args = (*PLAIN, f"run.dir={tmp_path}/run", f"{key}={tmp_path}/${{oc.env:MY_TOKEN}}")
    args += ("-m",) * ("sweep" in key)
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
    sweep = Sweep(tmp_path / "sweep", *PLAIN, *GUARDED, f"hydra/launcher={launcher}")
    said = [sweep.run(env=holding(token)) for token in (FIRST, SECOND)]
    assert [record["status"] for record in sweep.records.values()] == ["skipped"]
    assert_absent(tmp_path, *said)


@pytest.mark.slow
def test_a_job_whose_name_came_from_a_typed_secret_is_found(tmp_path):
    sweep = Sweep(tmp_path / "sweep", *PLAIN, *GUARDED[:-1], f"+data.train.token={FIRST}")
    assert_absent(tmp_path, sweep.run(env={"SERVER_EXPECTS": FIRST}))
    (record,) = sweep.records.values()
    typed = (arg.partition("=")[::2] for arg in record["overrides"])
    pairs = [(key, FIRST if key.endswith("token") else value) for key, value in typed]
    former = (sweep.dir / record["name"]).rename(sweep.dir / f"job_{short_hash(*pairs)}")
    sweep.run(env={"SERVER_EXPECTS": FIRST})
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
