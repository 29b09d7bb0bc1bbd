"""Fashion-MNIST: 70,000 28 x 28 pictures of clothes, by H. Xiao, K. Rasul and R. Vollgraf (MIT)."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from trainkeel import UsageError
from trainkeel.data import ArraySource, Data, cache_dir, download, fingerprint_files

URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the unpacked files, so that a mirror may have packed them anew.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def fashion_mnist(path: str | None = None, url: str | None = None) -> Data:
    """`path` holds the four IDX files, gzipped or not. Without it, they come from `url`, once."""

    def find(name: str) -> Path:
        if path:
            return _in_folder(Path(path).expanduser(), name)
        address = f"{(url or URL).rstrip('/')}/{name}.gz"
        return download(address, cache_dir() / "fashion_mnist" / name, SHA256[name], gunzip=True)

    def source(part: str) -> ArraySource:
        images, labels = find(f"{part}-images-idx3-ubyte"), find(f"{part}-labels-idx1-ubyte")
        arrays = {"inputs": _read_idx(images), "label": _read_idx(labels).astype(np.int64)}
        return ArraySource(arrays, fingerprint_files([images, labels]))

    return Data(source("train"), source("t10k"), num_classes=10, class_names=CLASSES.split(","))


def _in_folder(folder: Path, name: str) -> Path:
    for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    raise UsageError(f"data.path: {folder} has no {name} or {name}.gz.")


def _read_idx(path: Path) -> np.ndarray:
    """Two zeros, 8 for bytes, the number of axes, each axis's length, and then the values."""
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        if not content.startswith(b"\0\0\x08"):
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it, and get it again.") from None
