"""A node that is lost between an upload's headers and its body leaves the object as it was."""

import socket
import sys
from urllib.parse import urlsplit

from tests.harness import python, started
from tests.services.test_s3 import pytestmark, server  # noqa: F401

UPLOAD = (
    "from trainkeel.remote.location import Location as L; L('s3://runs/cut').upload('a', b'new')"
)


def test_an_upload_that_loses_its_body_replaces_nothing(server):  # noqa: F811
    server.fs.pipe_file("runs/cut/a", b"old")
    real = "127.0.0.1", urlsplit(server.env["AWS_ENDPOINT_URL"]).port
    with socket.create_server(("127.0.0.1", 0)) as relay:
        relay.settimeout(120)
        env = server.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.getsockname()[1]}"}
        with started(sys.executable, "-c", UPLOAD, env=env), relay.accept()[0] as client:
            headers = b"".join(iter(client.makefile("rb").readline, b"\r\n"))
    assert headers.startswith(b"PUT /runs/cut/")
    with socket.create_connection(real, timeout=60) as link:
        link.sendall(headers + b"\r\n")
        link.shutdown(socket.SHUT_WR)
        assert link.makefile("rb").read().startswith(b"HTTP/1.1")  # the server is done with it
    assert server.fs.cat("runs/cut/a") == b"old"
    python("-c", UPLOAD, env=server.env)
    assert server.fs.cat("runs/cut/a") == b"new"
