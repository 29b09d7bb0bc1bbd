import os
import random

import pytest

from trainkeel.run import manifest


@pytest.mark.parametrize("short_writes", [False, True])
def test_files_hold_their_pieces_and_are_described_as_if_read_back(
    short_writes, monkeypatch, tmp_path
):
    rng = random.Random(0)

    def write_a_part(descriptor, buffers):
        return os.write(descriptor, b"".join(buffers)[: rng.randint(1, 3000)])

    if short_writes:
        monkeypatch.setattr(os, "writev", write_a_part)
    monkeypatch.setattr(manifest, "BLOCK_BYTES", 4000)
    sizes = {"empty": [0], "many": [1] * 5000, "long": [12_001], "a/b": [3, 0, 4000, 3999, 9000, 1]}
    files = {tmp_path / name: list(map(rng.randbytes, each)) for name, each in sizes.items()}
    contents = {path: b"".join(pieces) for path, pieces in files.items()}
    assert manifest.write_files(files) == manifest.describe_files(contents)
    assert {path: path.read_bytes() for path in contents} == contents
    assert not files
