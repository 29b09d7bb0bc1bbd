"""`run.remote`: a copy of the run folder on object storage, from which any machine can continue."""

from pathlib import Path


def fetch_records(url: str, folder: Path) -> None:
    """Gets what eval.py needs before it can choose a checkpoint."""
    from trainkeel.errors import UsageError
    from trainkeel.remote.location import Location

    remote = Location(url)
    with remote.reaching():
        if not remote.result():
            raise UsageError(f"{url} holds no run. Check run.remote.")
        for name in ("result.json", "config.yaml", "data.json"):
            remote.download(name, folder / name)
