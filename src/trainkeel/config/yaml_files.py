"""Config files as editors save them: with a byte order mark, or with `---` above the header."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from trainkeel.base.errors import UsageError
from trainkeel.config.secrets import store_secrets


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
    """Hydra's own source stops looking for `# @package` at either.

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


def register() -> None:
    """Hydra's public registration can add a scheme, but --config-dir always uses `file`."""
    Plugins.instance()  # registers Hydra's own first
    SourcesRegistry.instance().types["file"] = FileConfigSource
