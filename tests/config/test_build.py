"""Nodes become objects as Hydra would make them, and no key of one is passed over."""

import random

import numpy as np
import pytest
from hydra.utils import instantiate

from tests.harness import PLAIN, Run, needs
from trainkeel import UsageError
from trainkeel.config.build import build, factory

HERE = __name__


def record(*args, **kwargs):
    return ["record", list(args), kwargs]


def drawn(size: int, peers=None):
    return [random.random() for _ in range(size)]


def grown(widths):
    widths.append(0)
    return widths


def broken():
    return 1 + "a"


def node(target, **keys):
    return {"_target_": f"{HERE}.{target}", **keys}


def test_each_call_builds_nested_targets_under_its_own_seed():
    make = factory("model", node("record", layers=[node("drawn", size=2)]))
    random.seed(3)
    first, second = make(), make()
    by_hand = random.Random(3)
    assert first[2]["layers"] == [[by_hand.random(), by_hand.random()]]
    assert second[2]["layers"] == [[by_hand.random(), by_hand.random()]]


def test_a_call_that_changes_its_arguments_leaves_the_next_alone():
    make = factory("model", node("grown", widths=[4]))
    assert make() == make() == [4, 0]


@pytest.mark.parametrize(
    "config",
    [
        node("record", _args_=[1, node("record", a=2)], b={"c": [node("record")]}),
        node("record", _recursive_=False, a=node("record", b=1)),
        node("record", a=node("record", _recursive_=False, b=[node("record")])),
        node("record", a=node("record", _convert_="none", b={"c": 1})),
    ],
)
def test_hydras_directives_mean_what_they_do_in_hydra(config):
    ours, theirs = build("task", config), instantiate(config, _convert_="all")
    assert ours == theirs
    assert type(ours[2].get("a", [0, 0, {}])) is type(theirs[2].get("a", [0, 0, {}]))


def test_a_nested_partial_is_left_for_its_parent_to_call():
    config = node("record", layer=node("record", _partial_=True, a=node("record"), _needs_={}))
    layer = build("model", config)[2]["layer"]
    assert layer(1) == ["record", [1], {"a": ["record", [], {}]}]
    assert layer()[2]["a"] is not layer()[2]["a"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (node("record", a=[node("drawn", sise=2)]), r"Did you mean model\.a\.0\.size"),
        (node("record", a=node("drawn", size="big")), "expected a valid integer"),
        (node("record", _args_=[node("absent")]), r"Can't load model\._args_\.0\._target_"),
        (node("drawn", size=1, _private=2), r"Unknown key model\._private"),
        (node("drawn", size=1, peers=3), r"model\.peers can't be set"),
        (node("record", _args_=3), "expected a list"),
        (node("record", _partial_=False), r"_partial_ can't apply"),
        (node("record", _convert_="some"), "must be all"),
    ],
)
def test_a_mistake_shows_before_anything_is_built(config, message):
    with pytest.raises(UsageError, match=message):
        factory("model", config, peers=object())


def test_a_target_that_cant_be_loaded_gives_the_cause(tmp_path, monkeypatch):
    (tmp_path / "needy").mkdir()
    (tmp_path / "needy/model.py").write_text("import not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="No module named 'not_installed'"):
        build("model", {"_target_": "needy.model.Model"})
    with pytest.raises(UsageError, match="has no attribute 'absent'"):
        build("model", node("absent"))


def test_arguments_that_dont_fit_are_told_from_a_bug_in_the_target():
    with pytest.raises(UsageError, match=r"under task\.a: missing a required argument: 'size'"):
        build("task", node("record", a=node("drawn")))
    with pytest.raises(UsageError, match="multiple values"):
        build("task", node("drawn", _args_=[1], size=2))
    with pytest.raises(UsageError, match=r"optimizer\.schedule can't be set"):
        factory("optimizer", node("record", schedule="linear"))(schedule=len)
    with pytest.raises(TypeError, match="unsupported operand"):
        build("task", node("broken"))


@needs("jax", "flax")
def test_nested_nnx_layers_draw_from_the_calls_rngs():
    from flax import nnx

    def linear(a, b):
        return {"_target_": "flax.nnx.Linear", "in_features": a, "out_features": b}

    def sequence(*layers):
        return {"_target_": "flax.nnx.Sequential", "_args_": list(layers)}

    model = factory("model", sequence(linear(3, 4), sequence(linear(4, 2))))(rngs=nnx.Rngs(5))
    rngs = nnx.Rngs(5)
    for layer, shape in zip(
        [model.layers[0], *model.layers[1].layers], [(3, 4), (4, 2)], strict=True
    ):
        np.testing.assert_array_equal(layer.kernel[...], nnx.Linear(*shape, rngs=rngs).kernel[...])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.num_classes=7", "too few for the data's 10 classes"),
        ("+schedule.steps=7", "Set train.steps"),
        ("+model.body._target=pkg.Body", "Did you mean _target_?"),
    ],
)
def test_a_key_that_would_be_passed_over_is_refused(override, message, tmp_path):
    (line,) = Run(tmp_path / "run", *PLAIN, override).train(code=2).output.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
