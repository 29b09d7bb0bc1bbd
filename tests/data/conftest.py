import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache, so that what an earlier test left can't stand in for the work."""
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TRAINKEEL_CACHE", str(path))
    return path
