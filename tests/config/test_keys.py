"""A key's role and default are declared once, in the schema."""

from pathlib import Path

import pytest

from trainkeel import UsageError
from trainkeel.config import schema
from trainkeel.config.keys import differences, has_role
from trainkeel.run.changes import check_changes

DATA = {"sets": {}}


def reader(path, header="auto", columns=(1, 2)):
    pass


@pytest.mark.parametrize(
    ("key", "role", "expected"),
    [
        ("cluster.sharding", schema.FREE, True),  # from its parent
        ("logger.wandb.project", schema.UNNAMED, True),
        ("data.train.size", schema.SCORED, True),
        ("data.workers", schema.SCORED, False),  # its own role replaces its parent's
        ("optimizer._target_", schema.FIXED, True),
        ("optimizer.lr", schema.FIXED | schema.FREE, False),
        ("train.log_every_other", schema.FREE, False),
    ],
)
def test_roles(key, role, expected):
    assert has_role(key, role) == expected


def test_a_key_that_an_old_config_lacks_has_the_schemas_default():
    assert differences({}, {"vars": {}, "evaluator.save_every": None}) == {}
    assert differences({}, {"model.dropout": 0.0}) == {"model.dropout": (None, 0.0)}


@pytest.mark.parametrize("backwards", [False, True])
def test_an_argument_that_a_config_lacks_has_its_targets_default(backwards):
    def changes(**added):
        node = {"_target_": f"{__name__}.reader"}
        configs = [({"data": node}, DATA), ({"data": node | added}, DATA)]
        return check_changes(*configs[:: -1 if backwards else 1], [], False, Path())

    assert changes(header="auto", columns=[1, 2]) == []
    with pytest.raises(UsageError, match=r"data\.header: (auto -> True|True -> auto)"):
        changes(header=True)
