"""Which parameters a group takes, and which configs are refused. No framework has a part in it."""

import pytest

from starter.muon import hidden
from trainkeel import UsageError
from trainkeel.config import schema
from trainkeel.config.groups import Groups
from trainkeel.run.changes import check_changes

MODEL = {"body.0.weight": (4, 3), "body.0.bias": (4,), "head.weight": (2, 4), "head.bias": (2,)}


def first(lr, weight_decay=0.0, beta=0.5):
    return "first", lr, weight_decay, beta


def second(lr, weight_decay=0.0, momentum=0.0):
    return "second", lr, weight_decay, momentum


def node(**groups):
    own = {"lr": 1.0, "weight_decay": 0.1, "beta": 0.9}
    return {"_target_": f"{__name__}.first", **own, "groups": groups}


def assigned(**named):
    groups = Groups(schema.Optimizer.model_validate(node(**named)))
    owners = [groups.assign(name, shape).name for name, shape in MODEL.items()]
    groups.check()
    return groups, owners


def test_the_first_group_that_matches_takes_a_parameter():
    groups, owners = assigned(a={"match": ["x", "head.*"], "ndim": 1}, b={"ndim": [0, 1], "lr": 2})
    assert owners == ["", "b", "", "a"]
    assert groups.describe().splitlines() == [
        *("Group a: 2 parameters", "  head.bias"),
        *("Group b: 4 parameters, lr=2.0", "  body.0.bias"),
        *("In no group: 20 parameters", "  body.0.weight, head.weight"),
    ]


def test_a_group_inherits_the_keys_that_its_optimizer_takes():
    other = {"match": "*", "_target_": f"{__name__}.second", "momentum": 0.3}
    groups, _ = assigned(a={"ndim": 1, "weight_decay": 0.0}, b=other)
    made = [group.make() for group in groups.all]
    assert made == [("first", 1, 0.1, 0.9), ("first", 1, 0, 0.9), ("second", 1, 0.1, 0.3)]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": {"match": "haed.bias"}}, r"groups\.a matches no .* names are head\.bias \(2,\)"),
        ({"a": {"match": "head.*", "ndim": 3}}, "matches no parameter"),
        ({"a": {"match": "*"}, "b": {"ndim": 1}}, r"groups\.b .* earlier groups take"),
        ({"a": {"lr": 0.1}}, "doesn't say which parameters"),
        ({"a": {"match": "*", "frozen": True}}, "freezes every parameter"),
        ({"a": {"ndim": 1, "betta": 0.1}}, r"Did you mean optimizer\.groups\.a\.beta"),
        ({"a": {"ndim": 1, "frozen": True, "_target_": "no.such"}}, "Can't load"),
    ],
)
def test_refusals(groups, message):
    with pytest.raises(UsageError, match=message):
        assigned(**groups)


def test_groups_are_refused_where_the_task_makes_its_own_optimizer():
    with pytest.raises(UsageError, match=r"doesn't use setup\.optimizer"):
        Groups(schema.Optimizer.model_validate(node(a={"ndim": 1}))).check()


def test_a_resume_notices_another_order_of_groups(tmp_path):
    a, b, data = {"ndim": 1}, {"match": "head.*"}, {"sets": {}}
    before, after = ({"optimizer": node(a=a, b=b)}, data), ({"optimizer": node(b=b, a=a)}, data)
    assert check_changes(before, before, [], False, tmp_path) == []
    assert len(check_changes(before, after, ["optimizer.groups"], False, tmp_path)) == 1
    with pytest.raises(UsageError, match=r"optimizer\.groups"):
        check_changes(before, after, [], False, tmp_path)


def test_muon_knows_the_head_by_its_outputs_unless_they_are_ambiguous():
    assert hidden({"a": 8, "fc": 10, "patch_embed": 8}, ["*embed*"], classes=10) == {"a"}
    assert hidden({"a": 10, "b": 10, "head.w": 10}, ["head.*"], classes=10) == {"a", "b"}
