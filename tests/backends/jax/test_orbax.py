"""Our writer of Orbax's format, with Orbax itself as the judge."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
import orbax.checkpoint as ocp  # noqa: E402

from tests.backends.counting import calls_in_all_threads  # noqa: E402
from tests.harness import python  # noqa: E402
from trainkeel.backends.jax.orbax import OrbaxStore  # noqa: E402
from trainkeel.run import frozen, manifest  # noqa: E402

DTYPES = "float32", "bfloat16", "float8_e5m2", "int4", "int8", "uint32", "bool", "complex64"


def bits(tree):
    return {k: (a.dtype, a.shape, np.asarray(a).astype(complex).tolist()) for k, a in tree.items()}


def test_orbax_reads_what_we_write_with_no_help(tmp_path):
    table = np.arange(-2, 4).reshape(2, 3)
    state = {dtype: jax.device_put(table.astype(jnp.dtype(dtype))) for dtype in DTYPES}
    state |= {"scalar": jax.device_put(np.float32(2.5)), "zeros": jax.device_put(np.zeros(3, "f"))}
    written = OrbaxStore().save(state, tmp_path)()
    assert written == manifest.describe_files(filter(lambda p: p.is_file(), tmp_path.rglob("*")))
    assert bits(ocp.PyTreeCheckpointer().restore(tmp_path)) == bits(state)
    assert bits(ocp.v1.load(tmp_path, checkpointable_name=None)) == bits(state)


@pytest.mark.parametrize("pinned", [False, True])
def test_each_save_holds_the_values_of_its_own_moment(pinned, tmp_path):
    store, state = OrbaxStore(pinned_host_transfer=pinned), {"a": jnp.zeros(5000)}
    step = jax.jit(lambda state: {"a": state["a"] + 1}, donate_argnums=0)
    for number in (0, 1):
        finish, old = store.save(state, tmp_path / str(number)), state["a"]
        state = jax.block_until_ready(step(state))
        assert old.is_deleted()  # so the save keeps no second state on the device
        finish()
        assert (store.restore({"a": jnp.ones(5000)}, tmp_path / str(number))["a"] == number).all()


def test_our_save_leaves_more_of_the_gil_to_the_loop_than_orbaxs(tmp_path):
    state = {f"w{number}": jax.device_put(np.zeros(5, "f")) for number in range(50)}
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False)
    with ocp.AsyncCheckpointer(handler) as orbax:

        def save_with_orbax(name):
            orbax.save(tmp_path / name, state)
            orbax.wait_until_finished()

        save_with_orbax("first")  # which imports more
        theirs = calls_in_all_threads(lambda: save_with_orbax("second"))
    ours = calls_in_all_threads(lambda: OrbaxStore().save(state, tmp_path / "ours")())
    assert 3 * ours < theirs


def test_a_large_state_is_read_in_parts(monkeypatch, tmp_path):
    monkeypatch.setattr("trainkeel.backends.jax.orbax.LEAST_BYTES_A_READ", 30)
    state = {name: jnp.arange(5.0) + number for number, name in enumerate("abcde")}
    OrbaxStore().save(state, tmp_path)()
    blank = {name: jnp.zeros(5) for name in state}
    assert bits(OrbaxStore().restore(blank, tmp_path)) == bits(state)


def test_a_missing_shard_isnt_read_as_zeros(tmp_path):
    OrbaxStore().save({"a": jnp.ones(3)}, tmp_path)()
    (tmp_path / "a/c.0").unlink()
    with pytest.raises(Exception, match="error while reading array"):
        OrbaxStore().restore({"a": jnp.ones(3)}, tmp_path)


def test_a_corner_is_the_same_on_a_device_as_on_the_host():
    table = np.arange(600, dtype="f").reshape(20, 30)
    np.testing.assert_array_equal(OrbaxStore().corner(jnp.asarray(table)), frozen.corner(table))


FOUR_DEVICES = """
import shutil, sys
from pathlib import Path
import jax, numpy as np, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from trainkeel.backends.jax import orbax
from trainkeel.backends.jax.orbax import OrbaxStore

root, table = Path(sys.argv[1]), np.arange(48.0, dtype="f").reshape(12, 4)
mesh, store = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y")), OrbaxStore(replica_parallel=True)
specs = {"a": P("y"), "b": P("y"), "c": P("x", "y"), "d": P(), "e": P(("x", "y"))}
state = {name: jax.device_put(table, NamedSharding(mesh, spec)) for name, spec in specs.items()}
assert len(store.save(state, root / "copied")()) == 2 + 2 + 4 + 1 + 4 + len(specs) + 3
orbax.LARGEST_SHARE_COPIED_ON_CPU = 0
store.save(state, root / "in_place")
ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)).save(
    root / "by_orbax", state
)
for saved in (root / "copied", root / "in_place", root / "by_orbax"):
    own = shutil.copytree(saved, saved.with_suffix(".own"))
    for path in [path for path in own.rglob("*") if path.is_file()]:
        if store.is_fetched_on_demand(path.relative_to(own).as_posix()):
            path.unlink()
    def fetch(paths):
        for path in paths:
            shutil.copy(saved / path.relative_to(own), path)
    blank = {name: jax.device_put(0 * table, NamedSharding(mesh, P(None, "x"))) for name in state}
    for array in store.restore(blank, own, fetch=fetch).values():
        np.testing.assert_array_equal(array, table)
"""


@pytest.mark.slow
def test_shards_are_written_once_and_fetched_for_another_layout(tmp_path):
    python("-c", FOUR_DEVICES, tmp_path, env={"JAX_NUM_CPU_DEVICES": 4, "JAX_PLATFORMS": "cpu"})
