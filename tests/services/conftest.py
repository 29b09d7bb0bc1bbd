"""Real servers on loopback, each started once for the tests that need it."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness import started

SLURM_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol")

# cred_expire cuts the wait before a requeue from two minutes to ten seconds.
SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_interval=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000
PartitionName=debug Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, conf):
        self.env = {"SLURM_CONF": str(conf)}

    def __call__(self, *command, check=True):
        env = os.environ | self.env
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def job(self, number):
        """The fields of `scontrol show job`."""
        words = self("scontrol", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)


@pytest.fixture(scope="session")
def slurm_server():
    """A one-node cluster of its own, whatever other Slurm this machine belongs to."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    programs = {name: shutil.which(name, path=path) for name in SLURM_PROGRAMS}
    if missing := [name for name, found in programs.items() if not found]:
        reason = f"needs {', '.join(missing)}: apt-get install slurm-wlm munge"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    with ExitStack() as stack:
        # Not under pytest's folder: a socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        conf = SLURM_CONF.format(folder=folder, user=getpass.getuser(), ports=_free_ports())
        (folder / "slurm.conf").write_text(conf)
        slurm = Slurm(folder / "slurm.conf")

        def serve(name, *args):
            return stack.enter_context(started(programs[name], *args, env=slurm.env, cwd=folder))

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        munge = serve("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        munge.until((folder / "munge.sock").exists, 60)
        serve("slurmctld", "-D")
        node = serve("slurmd", "-D", "-N", "localhost")
        node.until(lambda: slurm("sinfo", "-h", "-o", "%t", check=False) == "idle", 120)
        yield slurm


@pytest.fixture
def slurm(slurm_server):
    """Ends whatever the test leaves in the queue."""
    yield slurm_server
    deadline = time.monotonic() + 60
    while jobs := slurm_server("squeue", "-h", "-o", "%A").split():
        assert time.monotonic() < deadline, f"jobs {jobs} won't end"
        slurm_server("scancel", "--signal=KILL", *jobs, check=False)
        time.sleep(1)


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]
