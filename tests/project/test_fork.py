import re
import sys
import tomllib

import pytest
import yaml

from tests.project.checkouts import only_upstream

pytestmark = only_upstream

OWN = {
    "jax": {"jax", "flax", "optax", "orbax-checkpoint"},
    "torch": {"torch", "peft", "timm"},  # which would bring it back
    "kauldron": {"kauldron"},
}
COMPOSE_EVERY_OPTION = """
import importlib.util, pathlib, hydra
from omegaconf import OmegaConf
from trainkeel.config.keys import nodes

conf = pathlib.Path("conf").resolve()
with hydra.initialize_config_dir(str(conf), version_base="1.3"):
    for group in ("backend", "model", "task", "experiment"):
        for path in conf.glob(f"{group}/*.yaml"):
            config = hydra.compose("train", [f"{group}={path.stem}"])
            for key, _ in nodes(OmegaConf.to_container(config)):
                print(OmegaConf.select(config, f"{key}._target_".lstrip(".")))
"""


def requirements(checkout):
    """Those of a plain install, and those of the extras."""
    project = tomllib.loads(checkout.read("pyproject.toml"))["project"]
    extras = [r for group in project["optional-dependencies"].values() for r in group]
    return [{re.match(r"[\w-]+", r)[0] for r in rs} for rs in (project["dependencies"], extras)]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("jax", ["jax"]),
        ("torch", ["torch"]),
        ("kauldron", ["jax", "kauldron"]),
        ("", ["jax", "kauldron", "torch"]),
    ],
)
def test_a_fork_is_renamed_and_keeps_only_its_backends(keep, kept, checkout, upstream):
    checkout.write("src/starter/torch/__pycache__/mlp.pyc", "left by an earlier run")
    checkout.run("make", "fork", "NAME=zebra-finch", f"KEEP={keep}")
    checkout.commit("Start")
    files = checkout.files()

    assert checkout.files("src/trainkeel") == upstream.files("src/trainkeel")
    assert {path.name for path in checkout.path.glob("src/*")} == {"trainkeel", "zebra_finch"}
    assert "tests/zebra_finch/test_models.py" in files
    assert tomllib.loads(checkout.read("pyproject.toml"))["project"]["name"] == "zebra-finch"
    assert checkout.read("README.md").startswith("# zebra-finch\n")
    assert set(re.findall(r"\]\((.*?)\)", checkout.read("README.md"))) <= set(files)

    assert sorted(path.stem for path in checkout.path.glob("conf/backend/*")) == kept
    plain, extras = requirements(checkout)
    assert OWN[kept[0]] - {"peft", "timm"} <= plain
    conda = str(yaml.safe_load(checkout.read("environment.yml")))
    for backend, packages in OWN.items():
        assert (plain | extras) & packages == (packages if backend in kept else set())
        if backend not in kept:
            assert backend not in conda
            assert not list(checkout.path.glob(f"src/zebra_finch/{backend}"))
            assert not list(checkout.path.glob(f"examples/{backend}"))

    # Nothing that the fork must import, to run or to collect its tests, imports what is gone.
    for backend in OWN.keys() - kept:
        importing = rf"(?m)^(from|import) (zebra_finch\.)?{backend}\b".encode()
        loaded = (name for name in files if re.fullmatch(r"(src/zebra|.*/test)_.*\.py", name))
        unguarded = {name: files[name].partition(b"importorskip")[0] for name in loaded}
        assert [name for name, text in unguarded.items() if re.search(importing, text)] == []

    mentions = {name for name, text in files.items() if re.search(rb"\bstarter\b", text)}
    assert {name for name in mentions if "fork" not in name} == set()

    if len(kept) > 1:
        return  # these keep all the configs of a fork with one backend
    targets = checkout.run(sys.executable, "-c", COMPOSE_EVERY_OPTION, env={"PYTHONPATH": "src"})
    assert f"zebra_finch.{kept[0]}.mlp.MLP" in targets
    for module in set(re.findall(r"(?m)^(zebra_finch.*)\.\w+$", targets)):
        assert f"src/{module.replace('.', '/')}.py" in files


def test_configs_go_with_the_backend_that_they_are_bound_to(checkout):
    going = {
        "conf/task/marked.yaml": "_target_: other.Task\n_framework_: torch\n",
        "conf/data/needy.yaml": "_target_: other.data\n_needs_:\n  torch: torch\n",
        "conf/model/own.yaml": "_target_: starter.torch.own.Model\n",
        "conf/model/one.yaml": "_target_: starter.${backend.framework}.gan.Generator\n",
        "conf/model/wider.yaml": "defaults: [own, _self_]\nwidth: 2\n",
        "conf/experiment/deep/er.yaml": "defaults:\n- override /model: wider\n",
    }
    staying = {
        "conf/task/ours.yaml": "_target_: other.Task\n_framework_: jax # not torch\n",
        "conf/model/either.yaml": "# _framework_: torch\n_target_: other.torch_like.Model\n",
    }
    for name, text in (going | staying).items():
        checkout.write(name, text)
    checkout.commit("More configs")
    checkout.run("make", "fork", "NAME=myproject", "KEEP=jax")
    assert set(checkout.files("conf")) & {*going, *staying} == set(staying)


@pytest.mark.parametrize("keep", ["jax", "torch"])
def test_upstream_changes_merge_cleanly(keep, checkout, tmp_path):
    fork = checkout.clone(tmp_path / "fork")
    fork.run("make", "fork", "NAME=myproject", f"KEEP={keep}")
    fork.commit("Start")
    readme = fork.read("README.md")

    for name, text in checkout.files("src/trainkeel").items():
        checkout.write(name, f"# changed\n{text.decode()}# changed\n")
    checkout.write("src/trainkeel/new.py", "# new\n")
    checkout.write("README.md", "# Rewritten\n")
    for name in ("src/starter/shapes.py", "conf/train.yaml", "pyproject.toml", "tests/harness.py"):
        checkout.write(name, checkout.read(name) + "# appended\n")
    pyproject = checkout.read("pyproject.toml")
    checkout.write("pyproject.toml", re.sub(r"(?m)^version = .*", 'version = "99"', pyproject))
    checkout.commit("Later work")
    fork.run("git", "pull", "--no-rebase", "--no-edit", "origin", "main")

    assert fork.files("src/trainkeel") == checkout.files("src/trainkeel")
    assert fork.read("src/myproject/shapes.py").endswith("# appended\n")
    assert fork.read("README.md") == readme


def test_bad_arguments_are_refused_and_change_nothing(checkout):
    before = checkout.files()
    for name, keep, message in [
        ("", "", "NAME=myproject"),
        ("My Project!", "", "as in NAME=my_project"),
        ("3d", "", "can't name a package"),
        ("../up", "", "can't name a package"),
        ("a'$(info)", "", "can't name a package"),
        ("class", "", "Python already uses"),
        ("random", "", "Python already uses"),
        ("numpy", "", "dependency already uses"),
        ("sklearn", "", "dependency already uses"),
        ("trainkeel", "", "checkout already uses"),
        ("train", "", "checkout already uses"),
        ("fine", "jax,tensorflow", "Choose from jax, kauldron, torch"),
    ]:
        assert message in checkout.run("make", "fork", f"NAME={name}", f"KEEP={keep}", code=2)
    assert checkout.files() == before


def test_a_dirty_tree_and_a_second_fork_are_refused(checkout):
    for name in ("train.py", "notes.txt"):
        checkout.write(name, "my work")
        before = checkout.files()
        assert f"uncommitted changes ({name})" in checkout.run("make", "fork", "NAME=mine", code=2)
        assert checkout.files() == before
        checkout.commit("My work")
    checkout.run("make", "fork", "NAME=first")
    checkout.commit("Start")
    assert "a fork already" in checkout.run("make", "fork", "NAME=second", code=2)
