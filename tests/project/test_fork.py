"""make fork, and what a fork can do. With the real pip, they are in test_install.py."""

import re
import sys
import tomllib

import pytest

TOP = {"conf", "src", "tests", "train.py", "eval.py", "Makefile", "environment.yml", "README.md"}
TOP |= {"pyproject.toml", "constraints.txt", "LICENSE", ".gitignore", ".vscode"}
COMPOSE_EVERY_OPTION = """
from trainkeel.config.compose import default_conf, run_hydra
from trainkeel.copy_option import shipped_options
from hydra import compose

def compose_all(_):
    for option in shipped_options():
        if not option.startswith(("hydra/", "hparams_search=")):  # which need plugins
            print(option, compose("train", [option]).model.get("_target_"))

run_hydra(default_conf(), "train", [], compose_all)
"""


def project_of(checkout):
    return tomllib.loads(checkout.read("pyproject.toml"))


@pytest.fixture
def fork(checkout, tmp_path):
    """A fork of `checkout`, which is its upstream."""
    fork = checkout.clone(tmp_path / "fork").fork("torch")
    fork.borrow_environment()
    fork.run("make", "setup")
    return fork


@pytest.mark.parametrize(
    ("keep", "kept"), [("torch", ["torch"]), ("kauldron", ["jax"]), ("", ["jax", "torch"])]
)
def test_a_fork_is_small_and_pinned(keep, kept, checkout, upstream):
    checkout.write("src/starter/torch/__pycache__/mlp.pyc", "left by an earlier run")
    # With -S, no installed package can be imported.
    checkout.run(sys.executable, "-S", "tools/fork.py", env={"NAME": "zebra-finch", "KEEP": keep})
    files = checkout.files()

    assert {name.split("/")[0] for name in files} == TOP
    assert [path.name for path in checkout.path.glob("src/*")] == ["zebra_finch"]
    counted = files.keys() - {"conf/schema.json", "constraints.txt", "LICENSE"}
    assert len(files) <= 50 and sum(files[name].count(b"\n") for name in counted) <= 1500
    assert sorted(path.parent.name for path in checkout.path.glob("src/*/*/mlp.py")) == kept
    assert f"- backend: {kept[0]}\n" in checkout.read("conf/train.yaml")
    code = (text for name, text in files.items() if re.match(r"(conf|src)/(?!.*__init__)", name))
    assert b"starter." not in b"".join(code)
    project = project_of(checkout)["project"]
    assert project["name"] == "zebra-finch"
    assert project["dependencies"][0] == f"trainkeel @ git+{upstream.url}@{upstream.head}"


def test_the_pin_is_where_the_commit_can_be_fetched(checkout):
    def pinned(remote):
        checkout.run("git", "remote", "set-url", "origin", remote)
        checkout.run("make", "fork", "NAME=myproject")  # which asks no remote
        pin = project_of(checkout)["project"]["dependencies"][0]
        checkout.run("git", "reset", "--hard")
        return pin.removeprefix("trainkeel @ git+").removesuffix(f"@{checkout.head}")

    assert pinned("git@example.invalid:lab/keel.git") == "ssh://git@example.invalid/lab/keel.git"
    assert pinned("https://me:token@example.invalid/keel") == "https://example.invalid/keel"
    checkout.write("notes.txt", "mine")
    checkout.commit("Not pushed")
    assert pinned("https://example.invalid/keel") == checkout.url


def test_every_shipped_option_composes_and_the_forks_own_wins(fork, checkout):
    output = fork.run(".venv/bin/python", "-c", COMPOSE_EVERY_OPTION)
    models = dict(line.split() for line in output.splitlines())
    assert len(models) >= len(list(checkout.path.glob("conf/*/*.yaml"))) - 1
    assert models["model=mlp"] == models["stats=local"] == "myproject.torch.mlp.MLP"
    assert models["experiment=fashion_cnn"] == "starter.torch.cnn.CNN"
    assert "evaluator: checkpointed, none" in fork.run(".venv/bin/python", "eval.py", "--help")
    # A backend that isn't kept has the shipped code, and a shipped option gets its extras.
    script = "import importlib.util as u; print(u.find_spec('myproject.jax.mlp').origin)"
    assert "starter/jax/mlp.py" in fork.run(".venv/bin/python", "-c", script)
    fork.run("make", "train", "ARGS=data=table --cfg job")
    assert "-e .[dev,files,torch]" in fork.read(".venv/pip.log")


def test_copy_rewrites_the_names_and_overwrites_nothing(fork):
    fork.append("src/myproject/torch/mlp.py", "# changed\n")
    before = fork.files()
    copy = (".venv/bin/trainkeel", "copy")
    assert "mlp.py differs from the shipped one" in fork.run(*copy, "model=cnn", "task=dpo")
    after = fork.files()
    assert before.items() < after.items()
    assert "_target_: myproject.${backend.framework}.cnn.CNN" in fork.read("conf/model/cnn.yaml")
    assert "from myproject.shapes import" in fork.read("src/myproject/torch/cnn.py")
    assert "from myproject.data.records import" in fork.read("src/myproject/data/prompts.py")
    new = b"".join(after[name] for name in after.keys() - before.keys())
    assert re.findall(rb"starter\.\S+", new) == [b"starter.torch.mlp"]
    assert "src/myproject/jax/cnn.py" not in after

    assert "cnn.yaml exists already" in fork.run(*copy, "task=gan", "model=cnn", code=2)
    assert "Did you mean model=unet?" in fork.run(*copy, "model=unit", code=2)
    assert fork.files() == after
    (fork.path / "conf/model/mlp.yaml").unlink()
    assert "mlp.py exists already" in fork.run(*copy, "model=mlp", code=2)


def test_update_moves_the_pin_or_else_changes_nothing(fork, checkout):
    start, pins = checkout.head, checkout.read("constraints.txt")
    fork.write("constraints.txt", re.sub(r"(?m)^tqdm==.*", "tqdm==1", pins) + "mine==2\n")
    checkout.write("constraints.txt", re.sub(r"(?m)^(tqdm|numpy)==.*", r"\1==99", pins))
    checkout.append("conf/schema.json", "\n")
    checkout.append("CHANGELOG.md", "\n## Upgrade steps\n\n| keep a cat | Feed it. |\n")
    checkout.commit("Later work")
    before, pip = fork.files(), fork.read(".venv/bin/pip")

    fork.write(".venv/bin/pip", pip + "exit 1\n")
    assert "can't be installed" in fork.run("make", "update", code=2)
    fork.write(".venv/bin/pip", pip)
    assert "no branch, tag or commit nope" in fork.run("make", "update", "REF=nope", code=2)
    assert "isn't a trainkeel" in fork.run("make", "update", "FROM=.", code=2)
    assert fork.files() == before

    news = fork.run("make", "update").partition("has moved")[2]
    assert re.findall(r"(?m)^[#|-].*", news) == [
        "## Upgrade steps",
        "- If you keep a cat: Feed it.",
    ]
    changed = {name for name, _ in fork.files().items() ^ before.items()}
    assert changed == {"pyproject.toml", "constraints.txt", "conf/schema.json"}
    assert f'@{checkout.head}"' in fork.read("pyproject.toml")
    found = re.findall(r"(?m)^(?:tqdm|numpy|mine)==.*", fork.read("constraints.txt"))
    assert set(found) == {"numpy==99", "tqdm==1", "mine==2"}
    assert "up to date" in fork.run("make", "update")
    fork.run("make", "update", f"REF={start[:8]}")
    assert fork.read("pyproject.toml").encode() == before["pyproject.toml"]


def test_a_vendored_fork_needs_no_upstream(fork, checkout, tmp_path):
    fork.run("make", "vendor")
    fork.commit("Vendor")
    assert set(project_of(checkout)["project"]["dependencies"]) < set(
        project_of(fork)["project"]["dependencies"]
    )
    checkout.path.rename(tmp_path / "gone")
    again = fork.clone(tmp_path / "again")
    again.borrow_environment()
    again.append("src/trainkeel/conf/model/cnn.yaml", "mine: 7\n")
    assert "mine: 7" in again.run("make", "train", "ARGS=model=cnn --cfg job")
    assert "no pin to move" in again.run("make", "update", code=2)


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


def test_a_dirty_tree_is_refused(checkout):
    for name in ("train.py", "notes.txt"):
        checkout.write(name, "my work")
        before = checkout.files()
        assert f"uncommitted changes ({name})" in checkout.run("make", "fork", "NAME=mine", code=2)
        assert checkout.files() == before
        checkout.commit("My work")
