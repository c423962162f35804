"""The planner's choice for a described device and build, with no GPU."""

import torch

from buildsupport import targets
from warpgemm import _C

KIB = 1024
# Capability, SMs and shared memory. 13.0 stands for a GPU that does not exist yet.
DEVICES = {
    75: (75, 40, 64 * KIB),
    80: (80, 108, 163 * KIB),
    86: (86, 84, 99 * KIB),
    87: (87, 16, 163 * KIB),
    89: (89, 128, 99 * KIB),
    90: (90, 132, 227 * KIB),
    100: (100, 148, 227 * KIB),
    103: (103, 148, 227 * KIB),
    110: (110, 20, 227 * KIB),
    120: (120, 170, 99 * KIB),
    121: (121, 48, 99 * KIB),
    130: (130, 200, 64 * KIB),
}


def plan(m, n, k, capability=90, build="9.0", dtype=torch.bfloat16, transposed=(False, False), **request):
    x, w = (
        torch.empty(k, rows, dtype=dtype, device="meta").T if flip else torch.empty(rows, k, dtype=dtype, device="meta")
        for rows, flip in zip((m, n), transposed, strict=True)
    )
    chosen = targets.choose(build)
    compiled = [(c, False) for c in chosen.machine_code] + [(c, True) for c in chosen.ptx]
    return _C._explain_for(x, w, device=DEVICES[capability], build=compiled, **request)
