import pytest

from tests.project.checkouts import Checkout


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    """Shared: clone it to change it."""
    return Checkout.of_working_tree(tmp_path_factory.mktemp("upstream"))


@pytest.fixture
def checkout(upstream, tmp_path):
    return upstream.clone(tmp_path / "my project")
