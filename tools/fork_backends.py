"""What a fork loses with the backends that it doesn't keep."""

import re
import tomllib
from pathlib import Path

import conf_files

# What is installed only for a backend's sake, by its names on PyPI and conda-forge.
PACKAGES = {
    "jax": {"jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "equinox"},
    "torch": {
        "torch",
        "pytorch",
        "pytorch-cpu",
        "lightning",
        "torchmetrics",
        "peft",
        "timm",
        "trl",
    },
    "kauldron": {"kauldron"},
}


class Refusal(Exception):
    """Its message gives the cause and the fix."""


class Choice:
    def __init__(self, root: Path, keep: list[str]) -> None:
        self.root, self.conf = root, root / "conf"
        known = sorted(path.stem for path in self.conf.glob("backend/*.yaml"))
        keep = [name.lower() for name in keep] or known
        if unknown := [name for name in keep if name not in known]:
            raise Refusal(f"KEEP has no backend {unknown[0]!r}. Choose from {', '.join(known)}.")
        # A backend keeps the one whose models it uses, as Kauldron does JAX.
        texts = [conf_files.without_comments(self.conf / f"backend/{name}.yaml") for name in keep]
        frameworks = [conf_files.section(text, "framework").strip() for text in texts]
        self.kept = [name for name in known if name in keep + frameworks]
        self.gone = [name for name in known if name not in self.kept]
        self.packages = {package for name in self.gone for package in PACKAGES.get(name, ())}

    def files_to_drop(self, paths: list[str], package: str) -> set[str]:
        folders = [f"{top}/{name}/" for name in self.gone for top in (f"src/{package}", "examples")]
        dropped = {path for path in paths if path.startswith(tuple(folders))}
        options = {
            (match[1], match[2]): path
            for path in paths
            if (match := re.fullmatch(r"conf/(.+)/([^/]+)\.yaml", path))
        }
        bound = {option for option, path in options.items() if self._is_for_one_gone(path, package)}
        bound |= {("backend", name) for name in self.gone}
        selecting = (o for o in options if bound & conf_files.reached(self.conf, [o]))
        return dropped | {options[option] for option in selecting}

    def _is_for_one_gone(self, path: str, package: str) -> bool:
        text = conf_files.without_comments(self.root / path)
        named = {
            *conf_files.section(text, "_framework_").split(),
            *conf_files.needs(self.root / path),
            *re.findall(rf"_target_: *(?:{package}|trainkeel\.backends)\.(\w+)", text),
            *re.findall(r"_target_: *(\w+)", text),
            *re.findall(r"\bexamples[./](\w+)", text),
        }
        # A target that follows the backend, where only a backend that is gone has its module.
        for module in re.findall(rf"_target_: *{package}\.\$\{{backend\.framework\}}\.(\w+)", text):
            having = {p.parent.name for p in self.root.glob(f"src/{package}/*/{module}.py")}
            if having.isdisjoint(self.kept):
                named |= having & {*self.gone}
        return not named.isdisjoint([*self.gone, *self.packages])

    def edit(self, texts: dict[str, str], dropped: set[str], package: str) -> dict[str, str]:
        """New text for the files that list backends or their packages."""
        edited = {
            "conf/train.yaml": self._defaults(texts["conf/train.yaml"], dropped),
            "pyproject.toml": self._pyproject(texts["pyproject.toml"], package),
        }
        if lines := texts.get("environment.yml", "").splitlines(keepends=True):
            kept = (line for line in lines if _package(line) not in self.packages)
            edited["environment.yml"] = "".join(kept)
        return edited

    def _defaults(self, train: str, dropped: set[str]) -> str:
        """Where a default is gone, the first backend kept and its own choices take over."""
        first = self.kept[0]
        backend = self.conf / "backend" / f"{first}.yaml"
        instead = dict(conf_files.selections(self.conf, backend), backend=first)
        for group, option in conf_files.selections(self.conf, self.conf / "train.yaml"):
            if f"conf/{group}/{option}.yaml" in dropped:
                if group not in instead:
                    raise Refusal(f"The default {group}={option} needs a backend that isn't kept.")
                train = train.replace(f"- {group}: {option}", f"- {group}: {instead[group]}", 1)
        return train

    def _pyproject(self, text: str, package: str) -> str:
        project = tomllib.loads(text)["project"]
        extras = project["optional-dependencies"]
        # The default backend must work after a plain install.
        for requirement in extras.get(self.kept[0], []):
            text = re.sub(r"(?m)^dependencies = \[", rf'\g<0>\n    "{requirement}",', text)
        for extra, requirements in extras.items():
            if all(_package(requirement) in self.packages for requirement in requirements):
                text = re.sub(rf'(?m)^{extra} = \[(?:"[^"]*"|[^]"])*\].*\n', "", text)
        start, end = text.index("[project]"), text.index("\n[tool.")
        needed = text[start:end]
        for requirement in {
            r for group in [project["dependencies"], *extras.values()] for r in group
        }:
            if _package(requirement) in self.packages:
                needed = _without_item(needed, requirement)
        tools = text[end:]
        for name in self.gone:  # import-linter refuses a contract that names a missing module
            tools = _without_item(tools, f"{package}.{name}")
        return text[:start] + needed + tools


def _package(requirement: str) -> str:
    match = re.match(r"[\s-]*([\w.-]+)", requirement)
    return match[1].lower() if match else ""


def _without_item(toml: str, item: str) -> str:
    """Removes a string from lists, whether it has a line of its own or shares one."""
    item = re.escape(f'"{item}"')
    return re.sub(rf"(?m)^ *{item},? *(#.*)?\r?\n|, *{item}|{item}, *", "", toml)
