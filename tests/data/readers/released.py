"""Files that the first release read rightly, and a digest of what a reader makes of each.

Run with that release's src/ on PYTHONPATH, this prints released.json. That is never made again.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

CLEAN = "petal length,mass,label\n1.5,1250.5,setosa\n-0.25,980,café\n4,0.001,setosa\n2,7,café\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
STORY = "The café opened at nine — “late”, she said.\nIt cost 5 €.\n\nA second  paragraph.\n" * 9

SAVED = {
    "clean": CLEAN,
    "semicolons": GERMAN,
    "thousands": GERMAN.replace("1250,5", "1.250,5"),
    "spaced thousands": GERMAN.replace("1250,5", "1\xa0250,5").replace("-", "\u2212"),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"').replace("0.001", "+1E-03"),
    "tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "bars": CLEAN.replace(",", "|"),
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").strip(),
    "dos": CLEAN + "\x1a",
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "title": 'Flowers, by label\n"Made: 1 May",,\n\n' + CLEAN,
    "title with the label": "Grouped by;label\n" + GERMAN,
    "two headers": "size,size,kind\n" + CLEAN,
    "sep": "sep=;\n" + GERMAN,
    "names": CLEAN.replace("petal length,mass,label", ' Petal_Length , "MASS", Label '),
    "name of two lines": CLEAN.replace("petal length", '"petal\nlength"'),
    "numbers for names": CLEAN.replace("petal length,mass", "400,410"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": CLEAN.replace(",setosa", ', "setosa"'),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "separators after rows": CLEAN.replace("setosa", "setosa,").replace("café", "café,"),
    "index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "repeating index": "".join(
        f"{i % 2 if i else ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())
    ),
    "joined": CLEAN.replace("4,", "petal length,mass,label\n4,"),
    "decomposed": CLEAN.replace("é", "e\u0301", 1),
}


def written(folder, content, name="a.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


def drawn(width, form, rows=5000):
    """Longer than the lines that tell the columns' types."""
    rng = np.random.RandomState(width)
    values = rng.rand(rows, width) * 10.0 ** rng.randint(-1, 6, width)
    names = [*(f"x{i}" for i in range(width)), "label"]
    lines = [[*(form % x for x in row), str(rng.randint(3))] for row in values]
    return "".join(",".join(cells) + "\n" for cells in [names, *lines])


def cases(folder):
    """Each has a name, a reader and its arguments."""
    import pyarrow.csv
    import pyarrow.parquet
    from PIL import Image

    whole = drawn(4, "%d").replace(",", ";")
    tables = SAVED | {
        "one column": drawn(1, "%.17g"),
        "many columns": drawn(7, "%.17g"),
        "whole numbers": whole,
        "late decimals": whole + "1.5;2.25;3;4;0\n",
        "late comma": whole + "1.250;2,5;3;4;0\n",
        "late accent": (drawn(4, "%.3f") + "1,2,3,4,été\n").encode("cp1252"),
        "truth": "x;label\n" + "TRUE;10\nfalse;2,0\n1;-1\n0;2\n" * 2,
    }
    for name, content in tables.items():
        yield name, "table", {"path": written(folder, content), "eval_fraction": 0.5}
    path = written(folder, drawn(3, "%.2f"))
    yield "unscaled", "table", {"path": path, "normalize": False, "ignore": ["x1"]}
    yield "eval file", "table", {"path": path, "eval_path": written(folder, drawn(3, "%d"), "b")}
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(path), folder / "a.parquet")
    yield "parquet", "table", {"path": str(folder / "a.parquet")}
    path = written(folder, drawn(2, "%.2f").replace("x0,x1,label", "0,1,2"))
    yield "pandas' names", "table", {"path": path, "label": 2}
    path = written(folder, "x,label,note\n" + '1,a\n2,b,"one, two"\n3,a,5" tall\n4,b\n' * 2)
    yield "short rows", "table", {"path": path, "ignore": "note"}

    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
        path = written(folder, (STORY * 99).replace("\n", "\r\n").encode(encoding), "a.txt")
        yield encoding, "text", {"path": path}
    for name in ("train.py", "test_it.py", "b/c.md", "d", "e"):
        written(folder, STORY + name, f"code/{name}")
    yield "folder of text", "text", {"path": str(folder / "code")}

    rng = np.random.RandomState(0)
    pixels = rng.randint(256, size=(12, 8, 8))
    kinds = [pixels.astype("u1"), (pixels * 257).astype("u2"), (pixels / 255).astype("f4")]
    for i in range(12):
        for part in ("train", "val", "test"):
            (inner := folder / "pets" / part / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(kinds[i % 3][i]).save(inner / f"{i}.tif", description="")
    yield "image sets", "image_folder", {"path": str(folder / "pets"), "size": 8}
    yield "image split", "image_folder", {"path": str(folder / "pets/train"), "size": 8}

    labels = np.arange(12) % 3
    for name, array in {"numbers": labels, "words": labels.astype("S"), "maps": pixels}.items():
        named = {"train_inputs": pixels, "train_labels": array}
        np.savez(folder / "a.npz", **named, eval_inputs=pixels[:5], eval_labels=array[:5])
        yield f"arrays with {name}", "arrays", {"path": str(folder / "a.npz")}


def digests(folder):
    found = {}
    for name, reader, arguments in cases(folder):
        module = __import__(f"trainkeel.data.readers.{reader}", fromlist=[reader])
        data = getattr(module, reader)(**arguments)
        digest = hashlib.sha256(repr([data.num_classes, data.class_names]).encode())
        for key, source in data.sets.items():
            # Those of images and arrays hash the files, whose bytes depend on libraries' versions.
            digest.update(
                (key + source.fingerprint() if reader in ("table", "text") else key).encode()
            )
            for i in range(min(len(source), 20)):
                digest.update(b"".join(np.asarray(x).tobytes() for x in source[i].values()))
        found[name] = digest.hexdigest()[:16]
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        json.dump(digests(Path(scratch)), sys.stdout, indent=1)
