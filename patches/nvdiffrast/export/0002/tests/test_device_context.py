import nvdiffrast.torch as dr
import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_one_context_for_each_device_that_outlives_its_buffers() -> None:
    pos = torch.tensor([[[-1.0, -1, 0, 1], [1, -1, 0, 1], [0, 1, 0, 1]]], device="cuda")
    tri = torch.tensor([[0, 1, 2]], dtype=torch.int32, device="cuda")
    expected, _ = dr.rasterize(dr.RasterizeCudaContext(), pos, tri, (64, 64))

    context = dr.device_context(pos)
    assert dr.device_context(tri) is context
    assert dr.rasterize(context, pos, tri, (64, 64))[0].equal(expected)

    dr.release_device_context()
    assert dr.rasterize(context, pos, tri, (64, 64))[0].equal(expected)
