import gzip
import hashlib
import io
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.harness import started
from trainkeel import UsageError
from trainkeel.data import download

CONTENT = np.random.default_rng(0).bytes(200_000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Answers as the server's `plan` says, and then properly."""

    def do_GET(self):
        self.server.requests += 1
        way = self.server.plan.pop(0) if self.server.plan else "whole"
        body = CONTENT[::-1] if way == "wrong" else CONTENT
        body = gzip.compress(body) if self.path.endswith(".gz") else body
        self.send_response(404 if way == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:150_000])
        if way == "held":
            self.server.released.wait(120)
        if way != "torn":
            self.wfile.write(body[150_000:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.plan, server.requests, server.released = [], 0, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/file"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize("way", ["torn", "wrong", "missing"])
def test_only_a_whole_file_is_kept_and_it_is_fetched_once(way, ending, server, tmp_path):
    def fetch():
        return download(server.url + ending, tmp_path / "file", SHA256, gunzip=bool(ending))

    server.plan += [way] * 4
    with pytest.raises(UsageError, match=r"Couldn't download .*data\.path"):
        fetch()
    assert [path.name for path in tmp_path.iterdir()] == [".file.lock"]
    assert fetch().read_bytes() == fetch().read_bytes() == CONTENT
    assert server.requests == 5
    (tmp_path / "file").write_bytes(CONTENT[::-1])
    assert fetch().read_bytes() == CONTENT


def test_a_terminal_gets_a_progress_bar(server, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for screen, shown in [(Terminal(), True), (io.StringIO(), False)]:
        monkeypatch.setattr(sys, "stderr", screen)
        download(server.url, tmp_path / str(shown), SHA256)
        assert ("100%" in screen.getvalue()) == shown


@pytest.mark.slow
def test_ranks_wait_for_one_download_and_take_over_if_its_owner_dies(server, tmp_path):
    program = (
        "import pathlib, sys; from trainkeel.data import download; print('ready', flush=True); "
        "download(sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3])"
    )
    command = (sys.executable, "-c", program, server.url, tmp_path / "file", SHA256)
    server.plan += ["held"]
    with ExitStack() as stack:
        owner = stack.enter_context(started(*command))
        owner.until(lambda: list(tmp_path.glob("*.tmp")))
        others = [stack.enter_context(started(*command)) for _ in range(3)]
        owner.until(lambda: all("ready" in other.output for other in others))
        time.sleep(0.3)
        assert server.requests == 1
        owner.kill()
        for other in others:
            other.wait()
    assert server.requests == 2 and (tmp_path / "file").read_bytes() == CONTENT
    assert not list(tmp_path.glob("*.tmp"))
