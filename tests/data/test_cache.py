import os
import time

import numpy as np
import pytest

from starter.data import tokens
from trainkeel.data import cache as caching
from trainkeel.data.readers.text import text


def rewrite(path, content):
    """Keeps the file's size and time, as cp -p can."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def opening(path):
    return bytes(text(str(path), eval_fraction=0, seq_len=3).train[0]["inputs"].tolist())


def test_a_file_of_the_same_size_and_time_is_read_anew(tmp_path):
    (path := tmp_path / "a.txt").write_text("one two")
    assert opening(path) == b"one"
    rewrite(path, b"six ten")
    assert opening(path) == b"six"


@pytest.mark.parametrize("pattern", ["tokens/[!.]*", "tokens/.*.json", "files/*"])
def test_a_damaged_entry_is_made_again(pattern, tmp_path, cache):
    (path := tmp_path / "a.txt").write_text("one two")
    before = text(str(path)).train.fingerprint()
    damaged = list(cache.glob(pattern))
    assert damaged
    for entry in damaged:
        rewrite(entry, entry.read_bytes().translate(bytes.maketrans(b"o123", b"x231")))
    assert opening(path) == b"one" and text(str(path)).train.fingerprint() == before


def test_old_versions_and_unused_entries_are_evicted(tmp_path, cache):
    for version in range(4):
        (path := tmp_path / "a.txt").write_text(f"version {version}")
        opening(path)
    assert {e.read_text() for e in cache.glob("tokens/[!.]*")} == {"version 2", "version 3"}
    past = time.time() - (caching.UNUSED_DAYS + 1) * 86400
    for entry in cache.glob("tokens/*"):
        os.utime(entry, (past, past))
    opening(path)
    (other := tmp_path / "b.txt").write_text("other")
    opening(other)
    assert {e.read_text() for e in cache.glob("tokens/[!.]*")} == {"version 3", "other"}


def test_any_change_to_a_large_shard_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "MOST_BYTES_READ", 0)
    values, found, stored = np.ones(2**19, "u2"), [], None
    for token in (1, 2, 1):
        values[3000] = token  # between the blocks that are sampled
        np.save(tmp_path / "a.npy", values)
        data = tokens.tokens(str(tmp_path), eval_fraction=0, vocab_size=3, previous=stored)
        stored = data.derived
        found.append(data.train.fingerprint())
    assert found[0] == found[2] != found[1]
