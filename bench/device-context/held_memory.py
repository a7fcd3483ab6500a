"""A renderer that lives as long as the trainer takes one snapshot of a large mesh."""

import nvdiffrast.torch as dr
import torch

import harness
import rendering
from rendering import RESOLUTION


def free_mib() -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) // 2**20


arm = harness.start()
rendering.load_extension()
mesh = rendering.knot(16_000_000, arm.device)
# It also loads every kernel, whose memory is not the context's.
expected = dr.rasterize(dr.RasterizeCudaContext(), *mesh, RESOLUTION)[0]

before = free_mib()
context = dr.device_context(mesh.pos) if arm.patched else dr.RasterizeCudaContext()
dr.rasterize(context, *mesh, RESOLUTION)
grown = before - free_mib()
if arm.patched:
    dr.release_device_context()
held = before - free_mib()
print(f"after the snapshot, the context holds {held} of its {grown} MiB")

if dr.rasterize(context, *mesh, RESOLUTION)[0].equal(expected):
    print("it renders as before")
raise SystemExit(held > grown / 10)
