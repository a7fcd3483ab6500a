import pytest

from maisi_job import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "job")


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """What the default job gives when nothing disturbs it."""
    return Job(tmp_path_factory.mktemp("unbroken")).train()
