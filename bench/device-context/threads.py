"""Threads, each on its own stream, peel their own meshes with one shared context."""

import threading
from concurrent.futures import ThreadPoolExecutor

import nvdiffrast.torch as dr
import torch

import harness
import rendering

THREADS, ROUNDS = 4, 10

arm = harness.start()
rendering.load_extension()
shared = dr.device_context(arm.device) if arm.patched else dr.RasterizeCudaContext()
meshes = [rendering.soup(20_000 + number, 0.05, arm.device) for number in range(THREADS)]
together = threading.Barrier(THREADS)


def peel(context: dr.RasterizeCudaContext, mesh: rendering.Mesh) -> torch.Tensor:
    with dr.DepthPeeler(context, *mesh, rendering.RESOLUTION) as peeler:
        return torch.cat([peeler.rasterize_next_layer()[0] for _ in range(4)])


def count_wrong(mesh: rendering.Mesh, expected: torch.Tensor) -> int:
    together.wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        return sum(not peel(shared, mesh).equal(expected) for _ in range(ROUNDS))


alone = [peel(dr.RasterizeCudaContext(), mesh) for mesh in meshes]
torch.cuda.synchronize()
with ThreadPoolExecutor(THREADS) as pool:
    wrong = sum(pool.map(count_wrong, meshes, alone))
print(f"{wrong} of {THREADS * ROUNDS} renders on {THREADS} threads differ from those made alone")
