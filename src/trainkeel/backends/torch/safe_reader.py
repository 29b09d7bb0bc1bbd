"""Reading a DCP checkpoint without running code from it. Its .metadata is a pickle."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata, TensorStorageMetadata

from trainkeel.base.errors import RunError

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise RunError(f"the checkpoint's .metadata names {module}.{name}, and was refused")
        return super().find_class(module, name)


class SafeReader(FileSystemReader):
    """Tensors load with weights_only. Other values wouldn't, and their metadata isn't allowed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self._metadata: Metadata = _Unpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def tensors(self) -> dict[str, TensorStorageMetadata]:
        return self._metadata.state_dict_metadata
