import pytest

from trainkeel.base.errors import UsageError
from trainkeel.cluster.placement import mesh_shape


@pytest.mark.parametrize(
    ("sharding", "shard_size", "shape"),
    [
        ("replicated", None, (8, 1)),
        ("fsdp", None, (1, 8)),
        ("hybrid", None, (2, 4)),
        ("hybrid", 2, (4, 2)),
        ("hybrid", 8, (1, 8)),
    ],
)
def test_two_machines_of_four_devices(sharding, shard_size, shape):
    assert mesh_shape(sharding, shard_size, 8, 4) == shape


@pytest.mark.parametrize(
    ("sharding", "shard_size", "message"),
    [
        ("fsdp", 2, "no effect with cluster.sharding=fsdp"),
        ("replicated", 1, "Set cluster.sharding=hybrid"),
        ("hybrid", 4, "shard_size=4 doesn't divide .* one of: 1, 2, 3, 6"),
        ("hybrid", 12, "shard_size=12 doesn't divide"),
        ("hybrid", None, "by default one machine's 4 devices"),
    ],
)
def test_sizes_that_are_refused(sharding, shard_size, message):
    with pytest.raises(UsageError, match=message):
        mesh_shape(sharding, shard_size, 6, 4)
