"""The user's code: every loaded module that isn't Python's, an installed package's or trainkeel's.

A file is named as it is imported, such as package/models/mlp.py, so a checkout may move.
"""

import inspect
import os
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

_INSTALLED = (
    os.path.dirname(os.__file__) + os.sep,
    sysconfig.get_path("scripts") + os.sep,
    str(Path(__file__).parents[1]) + os.sep,
)
# Each file is read once, soon after its import: a later edit doesn't change what is running.
_sources: dict[str, bytes] = {}
_modules: dict[str, Any] = {}  # by the same names
_seen: dict[str, Any] = {}  # each module's spec, which a reload replaces


def sources() -> dict[str, bytes]:
    """Returns the contents of the user's files that this process has loaded so far."""
    for name, module in sys.modules.copy().items():
        spec = _attribute(module, "__spec__")
        if name not in _seen or _seen[name] is not spec:
            _seen[name] = spec
            _read(name, module)
    return dict(sorted(_sources.items()))


def checksums() -> dict[str, str]:
    return {name: checksum(content) for name, content in sources().items()}


def checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def changed_since(earlier: Mapping[str, str]) -> dict[str, bytes]:
    """Returns the contents of the files that have changed since `checksums` gave `earlier`.

    One that isn't loaded may be imported later, so it is looked for on the import path.
    """
    loaded = sources()
    found = {name: loaded[name] if name in loaded else _on_import_path(name) for name in earlier}
    return {k: now for k, now in found.items() if now is not None and checksum(now) != earlier[k]}


def note_cell(target: str) -> None:
    """A class or a function in a notebook has no file, so its functions' text stands for one."""
    found = getattr(sys.modules["__main__"], name := target.split(".")[1], None)
    members = [found, *(m for kind in getattr(found, "__mro__", ()) for m in vars(kind).values())]
    own = [m for m in members if inspect.isfunction(m) and m.__module__ == "__main__"]
    with suppress(OSError):  # code from exec has no text
        _sources[f"__main__/{name}"] = "\n".join(map(inspect.getsource, own)).encode()


def edited_since_import() -> list[str]:
    """Returns the loaded files that differ from what is running, as far as that can be told."""
    loaded = sources()
    return [name for name in loaded if _is_edited(loaded[name], _modules.get(name))]


def _is_edited(content: bytes, module: Any) -> bool:
    with suppress(OSError, TypeError):
        file = Path(_attribute(module, "__file__"))
        if file.read_bytes() != content:
            return True
        # The edit may be older than `content`, and an import leaves the bytecode the newer file.
        bytecode = Path(_attribute(module, "__cached__"))
        return not sys.dont_write_bytecode and bytecode.stat().st_mtime < file.stat().st_mtime
    return False


def _read(name: str, module: Any) -> None:
    file = _attribute(module, "__file__")
    # What a library generates, such as torch's compiled kernels, lies outside its own folder.
    package = _attribute(sys.modules.get(name.partition(".")[0]), "__file__")
    is_source = isinstance(file, str) and file.endswith(".py")
    if not is_source or is_installed(file) or is_installed(str(package)):
        return
    depth = name.count(".") + 1 + file.endswith("__init__.py")
    with suppress(OSError):
        key = "/".join(Path(file).parts[-depth:])
        _sources[key], _modules[key] = Path(file).read_bytes(), module


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "/site-packages/" in file or "/dist-packages/" in file


def _attribute(module: Any, name: str) -> Any:
    """Avoids `getattr`, which would make a lazy module load."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__").get(name) if is_module else None


def _on_import_path(name: str) -> bytes | None:
    for folder in sys.path:
        with suppress(OSError):
            return Path(folder, name).read_bytes()
    return None
