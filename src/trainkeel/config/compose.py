"""Composing a config with Hydra: its command line, its YAML files, and its errors made short."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.base.tree import map_leaves
from trainkeel.config.keys import flatten, has_role
from trainkeel.config.schema import PATH
from trainkeel.config.secrets import resolve_all_but_secrets, store_secrets

OVERRIDE = re.compile(r"(?P<prefix>[+~]*)(?P<key>\w[\w./@]*)=(?P<value>.*)", re.DOTALL)
CONFIG_NAMES = {"train": "train", "eval": "eval", "predict": "eval"}  # in conf/, by command
MULTIRUN_FLAGS = ("-m", "--multirun")
HYDRA_PATHS = ("hydra.run.dir", "hydra.sweep.dir")
PLUGIN_EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/sweeper/optuna": "optuna",
}


class SweepAsked(BaseException):  # Hydra would turn a callback's Exception into a warning
    def __init__(self, config: DictConfig) -> None:
        self.config = config


class _Refused(BaseException):
    """Carries a UsageError past Hydra, which would print a line of its own above it."""


class DetectSweep(Callback):
    """Leaves Hydra before a sweep has written anything, so that `trainkeel.sweep` can set it up."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        raise SweepAsked(config)


def default_conf() -> Path:
    """conf/ is inside the package in a wheel, and beside src/ in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


def run_hydra(conf: Path, name: str, args: list[str], task: Callable[[DictConfig], Any]) -> None:
    @functools.wraps(task)
    def carrying_errors(config: DictConfig) -> Any:
        try:
            return task(config)
        except UsageError as error:
            raise _Refused(error) from None

    # Hydra's public registration can add a scheme, but --config-dir always uses `file`.
    Plugins.instance()  # registers Hydra's own source first
    SourcesRegistry.instance().types["file"] = FileConfigSource
    if "--resolve" in args:
        _find_secrets(conf, name, args)
    try:
        with _command_line(args):
            hydra.main(str(conf), name, version_base="1.3")(carrying_errors)()
    except _Refused as refused:
        raise refused.args[0] from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UsageError(_explain(error, conf)) from None


def resolve(config: DictConfig) -> dict[str, Any]:
    try:
        return resolve_all_but_secrets(config)
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} needs a value: add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def quote(value: str) -> str:
    """`value` as Hydra's override grammar reads it back."""
    if re.fullmatch(r"[\w/.-]*[A-Za-z/][\w/.-]*", value, re.ASCII) and "/" in value:
        return value
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), value)
    return "'" + escaped.replace("${", r"\${") + "'"


def write_value(value: Any, text: Callable[[str], str] = quote) -> str:
    """Any config value in Hydra's override grammar. `text` writes the strings."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{write_value(item, text)}" for k, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(write_value(item, text) for item in value)}]"
    if isinstance(value, str):
        return text(value)
    return "null" if value is None else str(value).lower()


def store_typed_secrets(args: Sequence[str], origin: str = "") -> list[str]:
    """Returns the arguments with references in place of secrets, which go to the environment."""

    def store(arg: str) -> str:
        if not (match := OVERRIDE.fullmatch(arg)):
            return arg
        key, typed = match["key"], match["value"]
        try:
            override = OverridesParser.create().parse_override(arg)
        except HydraException:
            store_secrets({key: typed}, origin)  # so that the complaint doesn't quote it
            return arg
        if override.is_sweep_override():
            choices = list(override.sweep_iterator()) if override.is_choice_sweep() else []
            values = {key: map_leaves(lambda _, value: getattr(value, "text", value), choices)}
            if store_secrets(values, origin) != values:
                raise UsageError(
                    f"{key} holds a password or another secret, and has several values. Quote a "
                    "value that has a comma. To sweep secrets, write "
                    "${oc.env:FIRST},${oc.env:SECOND}."
                )
            return arg
        value = store_secrets({key: override.value()}, origin)[key]
        if repr(value) == repr(override.value()):
            return arg
        if isinstance(override.value(), str) and "\\" not in typed and "${" not in typed:
            mark = typed[0] if typed[0] in "'\"" else ""
            return f"{match['prefix']}{key}={mark}{value}{mark}"
        written = write_value(value, lambda text: quote(text).replace(r"\${", "${"))
        return f"{match['prefix']}{key}={written}"

    return [store(arg) for arg in args]


def quote_paths(args: Sequence[str]) -> list[str]:
    """Quotes paths, so that Hydra reads `run.dir=007` or `data.path=Données (1)` as typed."""

    def quoted(arg: str) -> str:
        match = OVERRIDE.fullmatch(arg)
        if not match or not (match["key"] in HYDRA_PATHS or has_role(match["key"], PATH)):
            return arg
        value = match["value"]
        is_sweep = "," in value and any(flag in args for flag in MULTIRUN_FLAGS)
        if is_sweep or value == "null" or value.startswith(("'", '"', "[")) or "${" in value:
            return arg
        return f"{match['prefix']}{match['key']}={quote(value)}"

    return [quoted(arg) for arg in args]


def with_overrides(args: list[str], *more: str) -> list[str]:
    """Adds them after the last override, since Hydra wants no flag between two overrides."""
    ends = [i + 1 for i, arg in enumerate(args) if OVERRIDE.fullmatch(arg) or arg.startswith("~")]
    end = max(ends, default=len(args))
    return [*args[:end], *more, *args[end:]]


def _find_secrets(conf: Path, name: str, args: list[str]) -> None:
    """Resolves the config once, so that the filter knows its secrets when Hydra prints it."""
    flags = ("--config-", "-cd", "-cn", "-cp")
    rest = [
        arg
        for before, arg in pairwise(["", *args])
        if OVERRIDE.fullmatch(arg)
        or arg.startswith(("~", *flags))
        or (before.startswith(flags) and "=" not in before)
    ]
    with suppress(UsageError):
        run_hydra(conf, name, with_overrides(rest, "hydra.mode=RUN", "hydra.run.dir=."), resolve)


@contextmanager
def _command_line(args: list[str]) -> Iterator[None]:
    # Flags that are one word go first, so that they may stand anywhere.
    args = sorted(args, key=lambda arg: not (arg in MULTIRUN_FLAGS or re.match(r"--[\w-]+=", arg)))
    argv, sys.argv = sys.argv, [sys.argv[0], *args]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, instead of printing and exiting
    try:
        yield
    finally:
        sys.argv = argv


def _explain(error: Exception, conf: Path) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"Can't read the override {error.override!r}. Write key=value, and quote a value that "
            "has odd characters: \"key='a (b)'\"."
        )
    if extra := PLUGIN_EXTRAS.get(getattr(error, "missing_cfg_file", "")):
        return f"This needs a Hydra plugin that isn't installed. Run: pip install -e '.[{extra}]'"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        hint = did_you_mean(f"{group}={option}", (f"{group}={o}" for o in error.options))
        return f"Unknown option {group}={option}. {hint}"
    if match := re.match(r"Ambiguous value for argument '(.*)'", text):
        return f"{match[1]} has several values. Add -m to sweep them, or write a list as [a,b]."
    if match := re.match(r"Could not override '([^']+)'", text):
        hint = did_you_mean(match[1], _known_keys(error, conf))
        hint += " Each backend has its own keys." if match[1].startswith("backend.") else ""
        return f"Unknown key {match[1]}. {hint} (To add a new key, write +{match[1]}=...)"
    return text.split("\n\n")[0]


def _known_keys(error: Exception, conf: Path) -> set[str]:
    """From the config that refused the key, since composing it again would take a while."""
    groups = {path.name for path in conf.iterdir() if path.is_dir()}
    node = getattr(error.__cause__, "parent_node", None)
    config: Any = {} if node is None else OmegaConf.to_container(node._get_root())
    return groups | set(flatten(config))


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """Reads numbers as YAML 1.2 does. In 1.1, `010` is 8, `1:30` is 90, and `-.5` is text."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:  # it has no quotes
            if re.fullmatch(r"[-+]?[0-9][0-9_]*(:[0-9._]+)+", value):
                return self.DEFAULT_SCALAR_TAG
            if re.fullmatch(r"[-+]?([0-9][0-9_]*|0o[0-7]+)", value):
                return "tag:yaml.org,2002:int"
            if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", value):
                return "tag:yaml.org,2002:float"
        return super().resolve(kind, value, implicit)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


class FileConfigSource(file_config_source.FileConfigSource):
    """Also finds `# @package` after a byte order mark or `---`, and keeps secrets from Hydra.

    A launcher's workers register Hydra's again, and leave ours in place only if it has that name.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)
        try:
            with path.open(encoding="utf-8-sig") as file:
                header = self._get_header_dict(re.sub(r"(?m)^---", "", file.read()))
                file.seek(0)
                content = yaml.load(file, _Loader) or {}
        except UnicodeError:
            raise UsageError(f"{path} isn't in UTF-8. Save it with that encoding.") from None
        if not isinstance(content, dict | list):
            raise UsageError(f"{path} has no keys. Write each as `key: value`.")
        config = OmegaConf.create(store_secrets(content, config_path.removesuffix(".yaml")))
        return ConfigResult(self.provider, self.full_path(), config, header)
