"""`make vendor` in a fork: replaces its pin by a copy of trainkeel, to change as you like."""

import os
import re
import shutil
import tomllib

import in_venv
from in_venv import ROOT
from pin import LINE, SOURCE, Refusal, read_pin, run_command

FOLDERS = {"src/trainkeel": "src/trainkeel", "src/starter": "src/starter"}
FOLDERS |= {"conf": "src/trainkeel/conf", "docs": "src/trainkeel/docs"}
TOOLS = ("conf_files.py", "in_venv.py", "pin.py", "update.py", "vendor.py")  # for the Makefile


def vendor() -> None:
    if not (pin := read_pin(ROOT)):
        raise Refusal("This project has its own copy of trainkeel already, in src/trainkeel.")
    targets = [*FOLDERS.values(), *(f"tools/{name}" for name in TOOLS)]
    if taken := [path for path in targets if os.path.lexists(ROOT / path)]:
        raise Refusal(f"{taken[0]} exists already. Rename it first.")
    upstream = tomllib.loads((SOURCE / "pyproject.toml").read_text("utf-8"))["project"]
    needs = ",\n    ".join(f'"{need}"' for need in upstream["dependencies"])
    text = re.sub(f'"{LINE.pattern}"', needs, (ROOT / "pyproject.toml").read_text("utf-8"))
    text = text.replace(
        "\n[tool.trainkeel]", f'\n[tool.trainkeel]\nvendored = "{pin.url}@{pin.commit}"'
    )
    if "[project.scripts]" not in text:
        text += "\n[project.scripts]\n"
    script = f'trainkeel = "{upstream["scripts"]["trainkeel"]}"'
    text = text.replace("[project.scripts]", f"[project.scripts]\n{script}")

    for source, target in FOLDERS.items():
        ignored = shutil.ignore_patterns("__pycache__", "images")
        shutil.copytree(SOURCE / source, ROOT / target, ignore=ignored)
    (ROOT / "tools").mkdir(exist_ok=True)
    for name in TOOLS:
        shutil.copy(SOURCE / "tools" / name, ROOT / "tools")
    (ROOT / "pyproject.toml").write_text(text, "utf-8")
    in_venv.install(set())
    print(f"src/trainkeel and src/starter are yours, as of {pin.commit[:7]}. Commit them.")


if __name__ == "__main__":
    run_command(vendor)
