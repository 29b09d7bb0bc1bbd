"""`run.remote` against SeaweedFS's S3 server on loopback."""

import json
import os
import shutil
import signal
import socket
from contextlib import suppress

import pytest

from tests.harness import PLAIN, Run, backends, free_port, needs, python, ranks, started, tiny
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.services, pytest.mark.slow, needs("s3fs")]
KEY, SECRET = "test-key", "a-secret-that-must-not-leak"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import s3fs

    if not shutil.which("weed") and not os.environ.get("CI"):
        pytest.skip("needs SeaweedFS's weed on PATH")
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identities = [user | {"actions": ["Admin"]}]
    for name, actions in {"reader": ["Read", "List"], "writer": ["Read", "List", "Write"]}.items():
        keys = [{"accessKey": name, "secretKey": SECRET}]
        identities.append({"name": name, "credentials": keys, "actions": actions})
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"]
    options += ["-s3", f"-s3.config={folder}/s3.json", f"-s3.port={port}", "-s3.port.iceberg=0"]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.electionTimeout=1s"]
    others = ["master.port", "volume.port", "filer.port"]
    options += [
        f"-{name}={free_port()}" for name in [*others, *(f"{n}.grpc" for n in [*others, "s3.port"])]
    ]
    endpoint = f"http://127.0.0.1:{port}"

    def answers():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with started("weed", "server", *options, cwd=folder) as process:
        process.until(answers, deadline=120)
        process.fs = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
        )
        process.fs.mkdir("runs")
        process.env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        process.env |= {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
        yield process


def uploaded(server, name):
    return sorted(
        int(path.split("/")[-2])
        for path in server.fs.glob(f"runs/{name}/checkpoints/*/manifest.json")
    )


@pytest.mark.parametrize("backend", backends("jax", "torch", "kauldron"))
def test_a_run_killed_mid_upload_continues_on_an_empty_disk(backend, server, shared_run, tmp_path):
    run = Run(
        tmp_path / "run", *tiny(backend), f"run.remote=s3://runs/{backend}", "checkpointer.keep=4"
    )
    first = run.train(code=-9, fault=Fault("SIGKILL", "upload", 30), env=server.env)
    assert uploaded(server, backend) == [10, 20] and server.fs.find(
        f"runs/{backend}/checkpoints/30"
    )
    shutil.rmtree(run.dir)
    second = run.train("checkpointer.keep=2", env=server.env)
    assert run.attempts[1]["from_step"] == 20
    run.assert_equals(shared_run(*tiny(backend)))
    assert (
        server.fs.cat(f"runs/{backend}/model.safetensors")
        == (run.dir / "model.safetensors").read_bytes()
    )
    assert uploaded(server, backend)[-2:] == [30, 40] and 10 not in uploaded(server, backend)
    assert SECRET not in first.output + second.output
    assert not any(SECRET.encode() in content for content in run.files().values())
    found = Run(tmp_path / "elsewhere").evaluated(f"run.remote=s3://runs/{backend}", env=server.env)
    assert found == {"step": 40, "metrics": run.result["metrics"]}


def test_a_follower_that_may_only_read(server, tmp_path):
    from tests.run.test_follow import following, scores

    remote = "run.remote=s3://runs/followed"
    run, copy = Run(tmp_path / "run", *PLAIN, remote, "checkpointer.keep=4"), Run(tmp_path / "copy")
    with following(copy, remote, env=server.env | {"AWS_ACCESS_KEY_ID": "reader"}) as follower:
        run.train(env=server.env)
        follower.wait()
    assert list(scores(copy)) == [10, 20, 30, 40]
    assert scores(copy)[40] == run.result["metrics"]


@pytest.mark.parametrize("backend", backends())
def test_two_ranks_with_separate_folders(backend, server, shared_run, tmp_path):
    job = (
        *tiny(backend),
        "cluster.sharding=fsdp",
        "checkpointer.keep=4",
        "cluster.heartbeat_timeout=15",
    )
    nodes = [Run(tmp_path / name, *job, f"run.remote=s3://runs/two-{backend}") for name in "ab"]
    commands = [node.command() for node in nodes]
    with ranks(
        commands, server.env | Fault("SIGKILL", "upload", 30, rank=1).environment()
    ) as processes:
        processes[1].wait(-9)
    assert uploaded(server, f"two-{backend}") in ([10], [10, 20])
    for node in nodes:
        shutil.rmtree(node.dir)
    with ranks(commands, server.env) as processes:
        [process.wait() for process in processes]
    assert nodes[0].attempts[1]["from_step"] in (10, 20)
    nodes[0].assert_equals(shared_run(*job, "cluster.processes=2"))


def test_training_goes_on_through_an_outage(server, tmp_path):
    run = Run(
        tmp_path / "run",
        *PLAIN,
        "run.remote=s3://runs/outage",
        "+task.pause=0.05",
        "train.steps=100",
    )
    with run.start(env=server.env) as process:
        process.until(lambda: uploaded(server, "outage"))
        server.popen.send_signal(signal.SIGSTOP)
        try:
            process.until((run.dir / "model.safetensors").exists)
            assert process.code is None and run.result["status"] == "running"
        finally:
            server.popen.send_signal(signal.SIGCONT)
        process.wait()
    assert uploaded(server, "outage")[-3:] == [80, 90, 100]
    assert json.loads(server.fs.cat("runs/outage/result.json")) == run.result


@pytest.mark.parametrize(
    ("bucket", "key"), [("runs", "reader"), ("no-such-bucket", "writer"), ("runs", "unknown")]
)
def test_a_remote_that_cant_be_written_is_refused_at_the_start(bucket, key, server, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, f"run.remote=s3://{bucket}/refused")
    output = run.train(code=2, env=server.env | {"AWS_ACCESS_KEY_ID": key}).output
    assert f"run.remote=s3://{bucket}/refused" in output and "credentials" in output
    assert not run.dir.exists() and "Traceback" not in output


COUNT_REQUESTS = """
from trainkeel.remote.location import Location

remote, requests = Location("s3://runs/pruned"), []
remote.exists("result.json")
remote._fs.s3.meta.events.register("before-send.s3", lambda **_: requests.append(1))
remote.remove_checkpoint(1)
print(len(requests))
"""


def test_pruning_takes_a_few_requests_however_many_files(server):
    names = ["manifest.json", *(f"state/w{n}/c.0" for n in range(200))]
    server.fs.pipe({f"runs/pruned/checkpoints/1/{name}": b"x" for name in names}, batch_size=16)
    assert 0 < int(python("-c", COUNT_REQUESTS, env=server.env).output.split()[-1]) <= 8
    # SeaweedFS lists the empty folder itself for a while.
    assert set(server.fs.find("runs/pruned/checkpoints/1/")) <= {"runs/pruned/checkpoints/1"}
