"""Renders so many million triangles, and compares the result with draws of parts that fit."""

import sys

import nvdiffrast.torch as dr
import torch

import harness
import rendering
from rendering import RESOLUTION

PART = 5_000_000
# Well above a triangle's own extent in depth, and well below the thickness of the knot.
DEPTH_TOLERANCE = 0.02

arm = harness.start()
rendering.load_extension()
dr.set_log_level(0)
millions = int(sys.argv[1])
# As in training, the context has drawn a smaller mesh before.
context = dr.RasterizeCudaContext()
dr.rasterize(context, *rendering.knot(10**6, arm.device), RESOLUTION)

pos, tri = rendering.knot(millions * 10**6, arm.device)
pos.requires_grad_()
rast, rast_db = dr.rasterize(context, pos, tri, RESOLUTION)
points = dr.interpolate(pos, rast, tri)[0]
dr.antialias(points, rast, pos, tri).sum().backward()

ids = dr.triangle_ids(rast)
confirmed, hidden = ids == 0, torch.zeros_like(ids, dtype=torch.bool)
with torch.no_grad():
    for first in range(0, len(tri), PART):
        part = tri[first : first + PART]
        part_rast, part_db = dr.rasterize(context, pos, part, RESOLUTION)
        part_points = dr.interpolate(pos, part_rast, part)[0]
        drawn = part_rast[..., 3] > 0
        same = (part_points == points).all(-1) & (part_db == rast_db).all(-1)
        confirmed |= drawn & same & (part_rast[..., 3].int() + first == ids)
        nearer = part_points[..., 3] < points[..., 3] - DEPTH_TOLERANCE
        hidden |= drawn & (nearer | (ids == 0))

high = ids[ids > 2**24].long() - 1
assert pos.grad is not None
if not (pos.grad.isfinite().all() and pos.grad[0, tri[high].long()].any()):
    raise SystemExit("the highest-numbered triangles got no finite gradient")
wrong = int((hidden | ~confirmed).sum())
print(
    f"{millions} million triangles: {wrong} of {int((ids > 0).sum())} covered pixels are wrong; "
    f"{len(high)} show an id above 2^24"
)
