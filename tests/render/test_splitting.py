"""The merge, the ids and the choice to split, on the CPU and against brute force."""

import struct

import nvdiffrast.torch as dr
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nvdiffrast.torch import (
    call_history,
    id_encoding,
    large_meshes,
    mesh_pieces,
    split_render,
    tile_load,
)

import brute_force
import rendering

CPU = torch.device("cpu")
SMALL = 9, 14
NO_RANGES = torch.empty(0, 2, dtype=torch.int32)
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def assert_same(found, expected):
    assert found[0].equal(expected[0])
    assert found[1].equal(expected[1])


def as_the_kernels_store(number):
    """Counts floats upwards from 2^24, where whole numbers stop fitting."""
    if number <= 2**24:
        return float(number)
    (bits,) = struct.unpack("i", struct.pack("f", 2**24))
    return struct.unpack("f", struct.pack("i", bits + number - 2**24))[0]


@given(st.integers(0, 2**29) | st.integers(2**24 - 3, 2**24 + 3))
def test_an_id_is_stored_as_the_kernels_read_it(number):
    stored = id_encoding.encode_ids(torch.tensor([number], dtype=torch.int32))
    assert stored.item() == as_the_kernels_store(number)
    assert dr.triangle_ids(stored[:, None].expand(1, 4)).tolist() == [number]


def test_ids_above_the_limit_reach_the_output(rasterizer, monkeypatch):
    pos, tri = rendering.soup(30, 0.8, CPU)
    first = 2**24 - 10
    padded = torch.cat([tri.new_zeros(first, 3), tri])
    monkeypatch.setattr(large_meshes, "WHOLE_TRIANGLES", 0)
    ranges = torch.tensor([[first, 30]], dtype=torch.int32)
    rast, _ = dr.rasterize(dr.RasterizeCudaContext(), pos[0], padded, SMALL, ranges)

    local = brute_force.layer(pos, tri, SMALL)[0][..., 3].int().flatten().tolist()
    expected = [as_the_kernels_store(number and number + first) for number in local]
    assert max(expected) > 2**24 + 10
    assert rast[..., 3].flatten().tolist() == expected


@reusing_fixtures
@given(triangles=st.integers(1, 60), piece=st.integers(12, 40), images=st.integers(1, 3))
def test_a_split_batch_equals_one_draw(rasterizer, split_into, triangles, piece, images):
    split_into(piece)
    mesh = rendering.soup(triangles, 0.7, CPU, images)
    rasterizer.draws.clear()
    found = dr.rasterize(dr.RasterizeCudaContext(), *mesh, SMALL)
    assert max(rasterizer.draws) <= piece
    assert_same(found, brute_force.layer(*mesh, SMALL))


@reusing_fixtures
@given(st.lists(st.tuples(st.integers(-5, 55), st.integers(0, 60)), min_size=1, max_size=3))
def test_split_ranges_equal_one_draw(rasterizer, split_into, spans):
    split_into(16)
    pos, tri = rendering.soup(50, 0.7, CPU)
    ranges = torch.tensor(spans, dtype=torch.int32)
    found = dr.rasterize(dr.RasterizeCudaContext(), pos[0], tri, SMALL, ranges)
    assert_same(found, brute_force.layer(pos[0], tri, SMALL, ranges))


@pytest.mark.parametrize("triangles", [5, 400])
def test_every_peeled_layer_equals_one_draw(rasterizer, split_into, triangles):
    split_into(100)
    pos, tri = rendering.soup(triangles, 0.9, CPU)
    # Copies tie in depth, and land in other pieces.
    tri = torch.cat([tri, tri[::3], tri[::7]])
    with dr.DepthPeeler(dr.RasterizeCudaContext(), pos, tri, (4, 5)) as peeler:
        layers = [peeler.rasterize_next_layer() for _ in range(18)]
    assert bool(layers[17][0].any()) == (triangles == 400)
    for index, found in enumerate(layers):
        assert_same(found, brute_force.layer(pos, tri, (4, 5), index=index))


def test_many_pieces_are_merged_on_the_way(rasterizer, split_into):
    split_into(40)
    mesh = rendering.soup(40 * (mesh_pieces._CANDIDATES_PER_PIXEL + 5), 0.2, CPU)
    found = dr.rasterize(dr.RasterizeCudaContext(), *mesh, SMALL)
    assert_same(found, brute_force.layer(*mesh, SMALL))


def test_backward_is_given_the_whole_mesh_and_the_merged_ids(rasterizer, split_into):
    split_into(16)
    pos, tri = rendering.soup(50, 0.7, CPU)
    rast, _ = dr.rasterize(dr.RasterizeCudaContext(), pos.requires_grad_(), tri, SMALL)
    for saved, expected in zip(rast.grad_fn.saved_tensors, (pos, tri, rast), strict=True):
        assert saved.equal(expected)


def test_a_mesh_that_fits_is_drawn_once(rasterizer):
    context, mesh = dr.RasterizeCudaContext(), rendering.soup(50, 0.7, CPU)
    for _ in range(2):
        assert_same(dr.rasterize(context, *mesh, SMALL), brute_force.layer(*mesh, SMALL))
    with dr.DepthPeeler(context, *mesh, SMALL) as peeler:
        for index in range(3):
            assert_same(peeler.rasterize_next_layer(), brute_force.layer(*mesh, SMALL, index=index))
    assert rasterizer.draws == [50] * 5
    assert context.cpp_wrapper.draws == 5


@pytest.mark.parametrize("error", ["subtriangle count overflow", "Cuda error: 2[cudaMalloc(&p);]"])
@pytest.mark.parametrize("drawn_before", [False, True])
def test_a_refused_draw_is_split_on_new_buffers(rasterizer, monkeypatch, error, drawn_before):
    monkeypatch.setattr(split_render, "_SMALLEST_PIECE", 4)
    context, mesh = dr.RasterizeCudaContext(), rendering.soup(90, 0.7, CPU)
    if drawn_before:
        dr.rasterize(context, *mesh, SMALL)
    buffers, rasterizer.capacity, rasterizer.error = context.cpp_wrapper, 20, error
    assert_same(dr.rasterize(context, *mesh, SMALL), brute_force.layer(*mesh, SMALL))
    assert context.cpp_wrapper is not buffers


def test_a_full_gpu_is_named(rasterizer):
    rasterizer.capacity, rasterizer.error = 0, "Cuda error: 2[cudaMalloc(&p);]"
    with pytest.raises(RuntimeError, match=r"out of GPU memory: .* even 90 triangles"):
        dr.rasterize(dr.RasterizeCudaContext(), *rendering.soup(90, 0.7, CPU), SMALL)


def test_another_error_is_not_retried(rasterizer):
    rasterizer.capacity, rasterizer.error = 0, "Cuda error: 700[cudaStreamSynchronize(stream);]"
    with pytest.raises(RuntimeError, match="Cuda error: 700"):
        dr.rasterize(dr.RasterizeCudaContext(), *rendering.soup(9, 0.7, CPU), SMALL)
    assert rasterizer.draws == [9]


@pytest.mark.parametrize(
    ("pos_shape", "triangles", "side", "message"),
    [
        ((1, 3, 4), 2**29 + 1, 8, "tri has 536,870,913 triangles"),
        ((64, 2**23, 4), 2**25, 8, "pos has 2,147,483,648 elements"),
        ((128, 3, 4), 2**25, 2048, "the output has 2,147,483,648 elements"),
    ],
)
def test_what_cannot_be_addressed_is_refused_first(rasterizer, pos_shape, triangles, side, message):
    pos = torch.zeros(1).expand(pos_shape)
    tri = torch.zeros(1, dtype=torch.int32).expand(triangles, 3)
    with pytest.raises(ValueError, match=message):
        dr.rasterize(dr.RasterizeCudaContext(), pos, tri, (side, side))
    assert rasterizer.draws == []


def touched_tiles(mesh, side):
    """By the pixels that each triangle covers: a little under what the rasterizer queues."""
    total = 0
    for row in mesh.tri:
        covered = brute_force.layer(mesh.pos, row[None], (side, side))[0][0, ..., 3] > 0
        total += int(covered.view(side // 8, 8, side // 8, 8).any(3).any(1).sum())
    return total


@pytest.mark.parametrize("size", [0.3, 1.0, 4.0])
def test_the_estimate_of_the_load_errs_on_the_safe_side(size):
    pos, tri = rendering.soup(60, size, CPU)
    mesh = rendering.Mesh(pos * torch.tensor([1, 1, 0, 1]), tri)
    pairs = touched_tiles(mesh, 128)
    assert tile_load.exceeds(int(0.9 * pairs), *mesh, (128, 128), NO_RANGES)
    assert not tile_load.exceeds(3 * pairs, *mesh, (128, 128), NO_RANGES)


@pytest.mark.parametrize("layout", ["last", "periodic"])
def test_the_sample_finds_a_heavy_part_of_a_mesh(layout):
    pos = torch.tensor([[[-1.0, -1, 0, 1], [3, -1, 0, 1], [-1, 3, 0, 1]]])
    tri = torch.zeros(2**21, 3, dtype=torch.int32)
    assert not tile_load.exceeds(2**30, pos, tri, (1024, 1024), NO_RANGES)
    heavy = slice(-(2**17), None) if layout == "last" else slice(5, None, 16)
    tri[heavy] = torch.tensor([0, 1, 2], dtype=torch.int32)
    assert tile_load.exceeds(2**30, pos, tri, (1024, 1024), NO_RANGES)
    for start, is_heavy in (0, True), (2**21 - 100, False):
        ranges = torch.tensor([[0, 1], [start, 2**21]], dtype=torch.int32)
        assert tile_load.exceeds(2**30, pos[0], tri, (1024, 1024), ranges) == is_heavy


def test_the_estimate_passes_over_what_the_kernel_skips():
    pos, tri = rendering.soup(50, 4.0, CPU)
    assert tile_load.exceeds(10, pos, tri, (64, 64), NO_RANGES)
    for mesh in (pos, tri + 10**6), (pos, -1 - tri), (pos * torch.nan, tri):
        assert not tile_load.exceeds(10, *mesh, (64, 64), NO_RANGES)


@pytest.fixture
def clock(monkeypatch):
    """Also lowers the limits, so that 100 large triangles in 32 × 32 pixels are too heavy."""
    now = [0.0]
    stand_in = type("Time", (), {"monotonic": staticmethod(lambda: now[0])})
    monkeypatch.setattr(call_history, "time", stand_in)
    monkeypatch.setattr(large_meshes, "time", stand_in)
    monkeypatch.setattr(call_history, "_new_contexts", call_history.Pace())
    monkeypatch.setattr(large_meshes, "WHOLE_PAIRS", 400)
    monkeypatch.setattr(split_render, "PIECE_PAIRS", 200)
    return now


def test_a_heavy_mesh_never_reaches_the_kernel_whole(rasterizer, clock, monkeypatch):
    monkeypatch.setattr(call_history, "_SCREENS_IN_A_ROW", 1)
    context, mesh = dr.RasterizeCudaContext(), rendering.soup(100, 2.0, CPU)
    for _ in range(3):
        found = dr.rasterize(context, *mesh, (32, 32))
    assert max(rasterizer.draws) < 100
    assert_same(found, brute_force.layer(*mesh, (32, 32)))


@pytest.fixture
def screens(monkeypatch):
    made, exceeds = [], tile_load.exceeds
    monkeypatch.setattr(tile_load, "exceeds", lambda *args: made.append(1) or exceeds(*args))
    return made


def test_a_context_for_each_call_is_a_tight_loop_too(rasterizer, clock, screens):
    for _ in range(30):
        dr.rasterize(dr.RasterizeCudaContext(), *rendering.soup(100, 0.01, CPU), (32, 32))
    assert len(screens) == 9


@pytest.mark.parametrize("reason", ["time", "setting", "size"])
def test_a_tight_loop_is_screened_now_and_then(rasterizer, clock, screens, monkeypatch, reason):
    if reason == "setting":
        monkeypatch.setattr(call_history, "SCREEN_SECONDS", 0)
    context = dr.RasterizeCudaContext()
    for _ in range(30):
        dr.rasterize(context, *rendering.soup(100, 0.01, CPU), (32, 32))
    assert len(screens) == (30 if reason == "setting" else 8)
    assert rasterizer.draws == [100] * 30

    clock[0] += call_history.SCREEN_SECONDS * (reason == "time")
    dr.rasterize(context, *rendering.soup(100 + (reason == "size"), 2.0, CPU), (32, 32))
    assert max(rasterizer.draws[30:]) < 100


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, 40), (0.25, 12)])
def test_a_slow_loop_is_screened_at_every_call(rasterizer, clock, screens, seconds, expected):
    context = dr.RasterizeCudaContext()
    for _ in range(40):
        dr.rasterize(context, *rendering.soup(100, 0.01, CPU), (32, 32))
        clock[0] += seconds
    assert len(screens) == expected


@pytest.mark.parametrize(("first", "renewed"), [(20, True), (2, False)])
def test_a_larger_batch_does_not_inherit_long_queues(rasterizer, clock, first, renewed):
    context = dr.RasterizeCudaContext()
    buffers = context.cpp_wrapper
    dr.rasterize(context, *rendering.soup(first, 2.0, CPU), (32, 32))
    dr.rasterize(context, *rendering.soup(2, 0.1, CPU, images=4), (32, 32))
    assert (context.cpp_wrapper is not buffers) == renewed
