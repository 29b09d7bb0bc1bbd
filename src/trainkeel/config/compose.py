"""Composing a config with Hydra: its command line, its YAML files, and its errors made short."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.core_plugins import file_config_source
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_automatic_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.base.project import SHIPPED_CONF, conf_folders, find_project
from trainkeel.base.tree import map_leaves
from trainkeel.config.keys import flatten, has_role
from trainkeel.config.schema import PATH
from trainkeel.config.secrets import resolve_all_but_secrets, store_secrets

OVERRIDE = re.compile(r"(?P<prefix>[+~]*)(?P<key>\w[\w./@]*)=(?P<value>.*)", re.DOTALL)
CONFIG_NAMES = {"train": "train", "eval": "eval", "predict": "eval", "batch": "train"}  # in conf/
MULTIRUN_FLAGS = ("-m", "--multirun")
HYDRA_PATHS = ("hydra.run.dir", "hydra.sweep.dir")
PLUGIN_EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/launcher/submitit_slurm": "slurm",
}


class SweepAsked(BaseException):  # Hydra would turn a callback's Exception into a warning
    loader: Any  # Hydra's, which composes the jobs' configs

    def __init__(self, config: DictConfig) -> None:
        self.config = config


class _Refused(BaseException):
    """Carries a UsageError past Hydra, which would print a line of its own above it."""


class DetectSweep(Callback):
    """Leaves Hydra before a sweep has written anything, so that `trainkeel.sweep` can run it."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        raise SweepAsked(config)


def default_conf() -> Path:
    """Returns the project's conf/, or else trainkeel's own."""
    return project / "conf" if (project := find_project()) else SHIPPED_CONF


def run_hydra(conf: Path, name: str, args: list[str], task: Callable[[DictConfig], Any]) -> None:
    """Does the job of `hydra.main`, which composes each config twice and prints its own errors."""

    def carrying_errors(config: DictConfig) -> Any:
        try:
            return task(config)
        except UsageError as error:
            raise _Refused(error) from None

    flags = get_args_parser().parse_intermixed_args(args)
    version.setbase("1.3")
    search = create_automatic_config_search_path(str(conf), None, flags.config_path or str(conf))
    # Hydra's public registration can add a scheme, but --config-dir always uses `file`.
    SourcesRegistry.instance().types["file"] = FileConfigSource
    anchor = SearchPathQuery(provider="schema")
    if folder := flags.config_dir:
        if not os.path.isdir(folder):
            raise UsageError(f"--config-dir {folder} isn't a folder.")
        search.prepend("command-line", f"file://{os.path.abspath(folder)}", anchor)
    for shipped in conf_folders(conf)[1:]:
        search.prepend("trainkeel", f"file://{shipped}", anchor)
    try:
        with short_errors(conf):
            app = Hydra.create_main_hydra2(name, search)
            _follow_flags(app, flags.config_name or name, flags, carrying_errors)
    except _Refused as refused:
        raise refused.args[0] from None
    except SweepAsked as asked:
        asked.loader = app.config_loader
        raise
    finally:
        GlobalHydra.instance().clear()


@contextmanager
def short_errors(conf: Path) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UsageError(_explain(error, conf)) from None


def _follow_flags(app: Hydra, name: str, flags: Any, task: Callable[[DictConfig], Any]) -> None:
    overrides = flags.overrides
    if flags.help or flags.hydra_help:
        (app.app_help if flags.help else app.hydra_help)(name, get_args_parser(), flags)
    elif flags.cfg:
        if flags.resolve:  # so that the filter knows the secrets when Hydra prints them
            app.run(name, _find_secrets, [*overrides, "hydra.mode=RUN", "hydra.run.dir=."])
        app.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.resolve or flags.experimental_rerun:
        raise UsageError("--resolve needs --cfg, and run.dir replaces --experimental-rerun.")
    elif flags.info:
        app.show_info(flags.info, name, overrides)
    elif flags.shell_completion:
        app.shell_completion(name, overrides)
    elif flags.multirun:
        app.multirun(name, task, [*overrides, "hydra.mode=MULTIRUN"])
    else:
        try:
            app.run(name, task, overrides)
        except (AssertionError, HydraException):  # as when the config itself asks for a sweep
            if app.get_mode(name, overrides) is not RunMode.MULTIRUN:
                raise
            app.multirun(name, task, overrides)


def _find_secrets(config: DictConfig) -> None:
    with suppress(UsageError):
        resolve(config)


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


def _explain(error: Exception, conf: Path) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"Can't read the override {error.override!r}. Write key=value, and quote a value that "
            "has odd characters: \"key='a (b)'\"."
        )
    if extra := PLUGIN_EXTRAS.get(getattr(error, "missing_cfg_file", "")):
        return f"This needs a Hydra plugin that isn't installed. Run: pip install -e '.[{extra}]'"
    if re.search(r"'hydra/sweeper/.* schema", text):
        return "trainkeel drives Optuna itself. Run: pip uninstall hydra-optuna-sweeper"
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
    groups = {path.name for each in conf_folders(conf) for path in each.glob("*/")}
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
