import gzip
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from starter.data.fashion_mnist import SHA256, fashion_mnist
from trainkeel import UsageError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
IMAGES = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)


def write_idx(folder, ending):
    for name in SHA256:
        array = IMAGES if "images" in name else np.uint8([9, 0, 4])
        content = (
            struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        )
        (folder / (name + ending)).write_bytes(gzip.compress(content) if ending else content)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_a_folder_is_read_and_a_bad_file_is_named(ending, tmp_path):
    write_idx(tmp_path, ending)
    example = fashion_mnist(str(tmp_path)).eval[2]
    assert example["label"] == 4 and (example["inputs"] == IMAGES[2]).all()
    path = tmp_path / f"t10k-images-idx3-ubyte{ending}"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UsageError, match=f"{path.name} is damaged"):
        fashion_mnist(str(tmp_path))
    path.unlink()
    with pytest.raises(UsageError, match="has no t10k-images"):
        fashion_mnist(str(tmp_path))


def from_mirror(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            return fashion_mnist(url=f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINKEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_mirror_with_other_files_is_refused(tmp_path):
    write_idx(tmp_path, ".gz")
    with pytest.raises(UsageError, match="checksum is wrong"):
        from_mirror(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN.exists(), reason="needs dataset-fashion-mnist")
def test_the_real_files_pass_their_checksums_and_are_kept(tmp_path):
    data = from_mirror(DEBIAN)
    assert np.bincount(data.train.arrays["label"]).tolist() == [6000] * 10
    assert data.eval.arrays["inputs"].shape == (10_000, 28, 28)
    assert from_mirror(tmp_path).train.fingerprint() == data.train.fingerprint()  # has nothing
