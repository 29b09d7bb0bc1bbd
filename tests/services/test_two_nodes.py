"""Two nodes that share only a slow link and an S3 server, through the loss of each and of the link.

All three are namespaces of this test's own, from which no packet can leave.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import pytest

from benchmarks.network import Network, Unavailable
from tests.harness import Run, backends, needs, started, tiny

pytestmark = [pytest.mark.services, pytest.mark.slow, needs("s3fs")]

NODES = "first", "second"
DELAY = 0.005  # seconds, one way
TIMEOUT = 10  # cluster.heartbeat_timeout
MOST_SECONDS_PAST_TIMEOUT = 5
KEY, SECRET = "test-key", "test-secret"


class Gate:
    """A hook that holds all ranks after one step, for as long as that step's file exists."""

    def after_step(self, run):
        gate = Path(os.environ["GATES"], str(run.step))
        if gate.exists():
            gate.with_suffix(f".reached{run.rank}").touch()
        while gate.exists():
            time.sleep(0.02)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs Linux's network namespaces")
    if not shutil.which("weed") and not os.environ.get("CI"):
        pytest.skip("needs SeaweedFS's weed on PATH")
    with ExitStack() as stack:
        try:
            nodes = Network(tmp_path_factory.mktemp("nodes"), [*NODES, "s3"], DELAY)
            stack.enter_context(nodes)
        except Unavailable as reason:
            pytest.skip(f"this machine doesn't allow network namespaces with a tunnel: {reason}")
        stack.enter_context(serving_s3(nodes))
        yield nodes


@contextmanager
def serving_s3(network):
    folder, address = network.folder / "s3", network.addresses["s3"]
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    options = [f"-ip={address}", f"-dir={folder}", "-master.telemetry=false"]
    options += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port=8333"]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.electionTimeout=1s"]
    make_bucket = [sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().mkdirs('runs', True)"]

    def has_bucket():
        command, env = [*network.on(NODES[0]), *make_bucket], os.environ | s3_variables(network)
        return subprocess.run(command, env=env, capture_output=True, timeout=120).returncode == 0

    with started(*network.on("s3"), "weed", "server", *options) as server:
        server.until(has_bucket, deadline=180)
        yield


def s3_variables(network):
    endpoint = f"http://{network.addresses['s3']}:8333"
    place = {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    return place | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


class Job:
    """One command, which each node runs on its own disk."""

    ports = count(29500, 2)

    def __init__(self, network, gates, *overrides):
        self.network, self.gates = network, gates
        self.command = Run(network.disk / "run", *overrides).command()
        self.runs = [Run(network.folder / name / "run") for name in NODES]  # as seen from outside

    def replace_disks(self, *names):
        for name in names:
            for folder in (self.network.folder / name).iterdir():
                shutil.rmtree(folder)

    @contextmanager
    def started(self):
        network, port = self.network, next(self.ports)
        network.reconnect()
        env = s3_variables(network) | {"GATES": self.gates}
        env["TRAINKEEL_CACHE"] = network.disk / "cache"
        with ExitStack() as stack:
            yield [
                stack.enter_context(
                    started(
                        *network.on(name), sys.executable, *self.command,
                        env=env | network.rank_variables(name, NODES, port),
                    )
                )
                for name in NODES
            ]  # fmt: skip

    def fail(self, step, lost=None):
        """Cuts the link at that step, once the save before it is uploaded. A lost node loses power.

        Returns the last line of each node that is left.
        """
        gate, marks = self.gates / str(step), f"{step}.reached*"
        gate.touch()
        with self.started() as processes:

            def is_ready():
                assert processes[1].code is None, processes[1].output
                held = len(list(self.gates.glob(marks))) == len(NODES)
                return held and self.runs[0].result.get("checkpoint") == step // 10 * 10

            processes[0].until(is_ready)
            self.network.cut(*NODES)
            if lost:
                self.network.cut(lost, "s3")
                processes.pop(NODES.index(lost)).kill()
            deadline = time.monotonic() + TIMEOUT + MOST_SECONDS_PAST_TIMEOUT
            gate.unlink()  # the next step's collective meets the dead link
            for process in processes:
                process.wait(1, deadline - time.monotonic())
            spent = time.monotonic() - deadline + MOST_SECONDS_PAST_TIMEOUT
            print(f"With {lost or 'the link'} lost, all ended {spent:.1f} s after the timeout.")
            return [process.output.splitlines()[-1] for process in processes]


def blames(line, rank):
    return line.startswith(f"Failed on rank {rank} ") and f"no heartbeat for {TIMEOUT} s" in line


@pytest.mark.parametrize("sharding", ["replicated", "fsdp"])
@pytest.mark.parametrize("backend", backends())
def test_a_run_outlasts_each_node_and_the_link(backend, sharding, network, shared_run, tmp_path):
    training = *tiny(backend), f"cluster.sharding={sharding}"
    job = Job(
        network, tmp_path, *training, f"run.remote=s3://runs/{backend}-{sharding}",
        f"cluster.heartbeat_timeout={TIMEOUT}", f"+hooks.gate._target_={__name__}.Gate",
    )  # fmt: skip
    job.replace_disks(*NODES)

    (line,) = job.fail(15, lost="second")
    assert blames(line, 1) and job.runs[0].result["error"]["rank"] == 1, line
    job.replace_disks("second")

    (line,) = job.fail(25, lost="first")
    assert blames(line, 0), line
    job.replace_disks("first")

    lines = job.fail(35)
    assert blames(lines[0], 1) and blames(lines[1], 0), lines
    job.replace_disks(*NODES)

    with job.started() as processes:
        for process in processes:
            process.wait()
    assert [attempt["from_step"] for attempt in job.runs[0].attempts] == [0, 10, 20, 30]
    job.runs[0].assert_equals(shared_run(*training, "cluster.processes=2"))
