import pytest

from environments import Environment
from toy import Toy
from toy_install import Installed


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def toy(tmp_path, shared_cache):
    return Toy(tmp_path / "a project", shared_cache)


@pytest.fixture
def empty(toy, tmp_path):
    """The toy project, and an environment with nothing in it yet."""
    return Installed(toy, Environment(tmp_path / "an environment"))


@pytest.fixture
def installed(empty):
    empty.unpack()
    return empty
