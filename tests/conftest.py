import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def no_process_group_after():
    """megatron-core needs one even in a job of one, and other libraries would take it up."""
    import torch.distributed as dist

    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def megatron_device(request, monkeypatch, no_process_group_after):
    """A job of one rank. Compiling the fusions for each shape would take minutes."""
    import torch

    import megatron_on_cpu

    megatron_on_cpu.prepare(monkeypatch, request.param)
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        yield request.param
