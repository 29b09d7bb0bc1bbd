"""Two nodes, one of whose names means a loopback address, as Debian sets a machine up."""

import sys
from contextlib import ExitStack

import pytest

from benchmarks.network import Network, Unavailable
from tests.harness import Run, backends, started, tiny

pytestmark = [
    *(pytest.mark.services, pytest.mark.slow),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's network namespaces"),
]
NODES = "first", "second"


@pytest.fixture
def network(tmp_path):
    with ExitStack() as stack:
        try:
            network = stack.enter_context(Network(tmp_path, NODES, delay=0))
        except Unavailable as reason:
            pytest.skip(f"this machine doesn't allow network namespaces with a tunnel: {reason}")
        hosts = tmp_path / "hosts"
        hosts.write_text(hosts.read_text().replace(network.addresses["second"], "127.0.1.1"))
        yield network


@pytest.mark.parametrize("backend", backends())
def test_the_error_names_the_variable_that_mends_it(backend, network, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend), "train.steps=6")

    def train(code, *before):
        with ExitStack() as stack:
            nodes = [
                stack.enter_context(
                    started(
                        *network.on(name), *before, sys.executable, *run.command(),
                        env=network.rank_variables(name, NODES),
                    )
                )
                for name in NODES
            ]  # fmt: skip
            return [node.wait(code).output for node in nodes]

    for output in train(2, "env", "--unset=GLOO_SOCKET_IFNAME"):
        line = output.splitlines()[-1]
        assert "rank 1 would listen on 127.0.1.1 of second" in line, output
        assert "GLOO_SOCKET_IFNAME" in line
    train(0)
    assert (run.result["status"], run.attempts[0]["processes"]) == ("finished", 2)
