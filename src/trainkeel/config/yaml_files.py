"""Config files as editors save them: with a byte order mark, or with `---` above the header."""

import re
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from trainkeel.base.errors import UsageError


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
                config = OmegaConf.load(file)
        except UnicodeError:
            raise UsageError(f"{path} isn't in UTF-8. Save it with that encoding.") from None
        return ConfigResult(self.provider, self.full_path(), config, header)


def register() -> None:
    """Hydra's public registration can add a scheme, but --config-dir always uses `file`."""
    Plugins.instance()  # registers Hydra's own first
    SourcesRegistry.instance().types["file"] = FileConfigSource
