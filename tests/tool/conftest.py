import pytest

from toy import Toy


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def toy(tmp_path, shared_cache):
    return Toy(tmp_path / "a project", shared_cache)
