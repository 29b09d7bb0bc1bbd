"""`make update` in a fork: moves its pin to $REF of $FROM, installs, and says what has changed."""

import os
import re
import signal
import subprocess
import sys

import in_venv
from in_venv import ROOT, VENV
from pin import LINE, SOURCE, Pin, Refusal, as_url, git, read_pin, run_command

CHANGED = (ROOT / "pyproject.toml", ROOT / "constraints.txt", ROOT / "conf" / "schema.json")


def update() -> None:
    if not (old := read_pin(ROOT)):
        raise Refusal(
            "This project has its own copy of trainkeel, so there is no pin to move. Revert the "
            "commit that vendored it, or apply upstream's changes by hand."
        )
    url = as_url(place) if (place := os.environ.get("FROM")) else old.url
    new = Pin(url, fetch(url, ref := os.environ.get("REF") or "HEAD"))
    if not git(SOURCE, "ls-tree", new.commit, "tools/update.py", "src/trainkeel").count("\n"):
        raise Refusal(
            f"{ref} of {url} isn't a trainkeel that a fork can depend on. Name one: "
            "make update FROM=URL_OR_PATH REF=COMMIT"
        )
    before = git(SOURCE, "rev-parse", "HEAD")
    is_newer = git(SOURCE, "rev-list", "-1", f"{before}..{new.commit}")
    if new == old or not (is_newer or place or ref != "HEAD"):  # it goes back only on request
        print(f"trainkeel is up to date, at {old.commit[:7]}.")
        return
    move(before, new)
    print(f"trainkeel has moved from {before[:7]} to {new.commit[:7]}.")
    print(news(file_at(before, "CHANGELOG.md"), file_at(new.commit, "CHANGELOG.md")))
    print("Run make test, and commit the change.")


def fetch(url: str, ref: str) -> str:
    """Returns the commit that `ref` names there."""
    try:
        git(SOURCE, "fetch", "--", url, ref)
        ref = "FETCH_HEAD"
    except Refusal:  # a short hash can't be asked for
        git(SOURCE, "fetch", "--", url, "+refs/heads/*:refs/remotes/fetched/*")
    try:
        return git(SOURCE, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except Refusal:
        raise Refusal(f"{url} has no branch, tag or commit {ref}.") from None


def move(before: str, new: Pin) -> None:
    """Rewrites the three files and installs, or else puts the files and the packages back."""
    pyproject, constraints, schema = CHANGED
    saved = {path: path.read_bytes() for path in (*CHANGED, in_venv.RECORD) if path.exists()}
    packages = installed_packages()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        git(SOURCE, "checkout", "--quiet", "--force", new.commit)
        pinned = LINE.sub(lambda _: new.requirement(), saved[pyproject].decode())
        pyproject.write_bytes(pinned.encode())
        theirs = (file_at(commit, constraints.name) for commit in (before, new.commit))
        constraints.write_text(merge_constraints(saved[constraints].decode(), *theirs), "utf-8")
        schema.write_bytes((SOURCE / "conf" / "schema.json").read_bytes())
        if not install():
            raise Refusal(f"trainkeel {new.commit[:7]} can't be installed; the cause is above.")
    except BaseException:
        git(SOURCE, "checkout", "--quiet", "--force", before)
        for path in (*CHANGED, in_venv.RECORD):
            if path in saved:
                path.write_bytes(saved[path])
            else:
                path.unlink(missing_ok=True)
        if packages and packages != installed_packages():
            print("Putting the earlier versions back.", flush=True)
            in_venv.write_record("", in_venv.read_record()["extras"])
            install()
        raise


def install() -> bool:
    """Uses the tools of the commit that is checked out, and sees that its command starts."""
    command = [sys.executable, str(SOURCE / "tools" / "in_venv.py"), "base"]
    environment = os.environ | {"ARGS": ""}
    return subprocess.call([*command, "-c", "import trainkeel.cli"], env=environment) == 0


def installed_packages() -> set[str]:
    names = {path.name for path in VENV.glob("lib/*/site-packages/*.dist-info")}
    return names | set(filter(None, [in_venv.installed_commit()]))


def merge_constraints(own: str, old: str, new: str) -> str:
    """Returns upstream's new lines, except for packages whose line the user changed or deleted."""

    def package(line: str) -> str:
        return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", line.strip())[0]).lower()

    own_lines, old_lines = own.splitlines(), old.splitlines()
    edited = {package(line) for line in set(own_lines) ^ set(old_lines)} - {""}
    kept = [line for line in new.splitlines() if package(line) not in edited]
    added = [line for line in own_lines if line not in old_lines or package(line) in edited]
    return "\n".join([*kept, *added, ""])


def news(old: str, new: str) -> str:
    """Returns the lines that the changelog has gained, under their headings."""
    seen, heading, lines = set(old.splitlines()), "", []
    for line in new.splitlines():
        if line.startswith("#"):
            heading = line
        elif line.strip() and line not in seen:
            lines += ["", heading] if heading else []
            lines.append(re.sub(r"^\| ([a-z].*?) \| (.*) \|$", r"- If you \1: \2", line))
            heading = ""
    return "\n".join([*lines, ""]) if lines else "The changelog has no new upgrade steps."


def file_at(commit: str, path: str) -> str:
    return git(SOURCE, "show", f"{commit}:{path}")


if __name__ == "__main__":
    run_command(update)
