"""The time for 64 million triangles, split, over four times that for 16 million, drawn whole."""

import statistics
import time

import nvdiffrast.torch as dr
import torch

import harness
import rendering

arm = harness.start()
rendering.load_extension()


def milliseconds(millions: int) -> float:
    context, mesh = dr.RasterizeCudaContext(), rendering.knot(millions * 10**6, arm.device)
    times = []
    for _ in range(21):
        torch.cuda.synchronize()
        began = time.perf_counter()
        dr.rasterize(context, *mesh, rendering.RESOLUTION)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


taken = {millions: milliseconds(millions) for millions in (16, 17, 24, 64)}
detail = ", ".join(f"{millions} million in {ms:.1f} ms" for millions, ms in taken.items())
harness.report_figure(taken[64] / (4 * taken[16]), detail)
