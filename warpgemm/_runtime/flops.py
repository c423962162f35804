"""Tells `FlopCounterMode` the cost of the private ops, which are what the public ones decompose into.

As for PyTorch's own ops, only the products count. A sparse one counts as if it were dense.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from warpgemm._runtime.native import PRODUCTS, Product

Shape = Sequence[int]


def _flops(products: Sequence[Product], *shapes: Any, **_: object) -> int:  # noqa: ANN401
    made = [one for one in products if shapes[one.b] is not None and (one.only_if is None or shapes[one.only_if])]
    return sum(2 * math.prod(shapes[one.a]) * shapes[one.b][-2] for one in made)


for _op, _products in PRODUCTS.items():
    register_flop_formula(_op.overloadpacket)(functools.partial(_flops, _products))


# Which rows have a group is known only on the device, so these count them all.
def _grouped_outer_flops(a: Shape, b: Shape, *_: object, **__: object) -> int:
    return 2 * math.prod(a) * b[1]


def _moe_flops(
    _x: Shape, index: Shape, _weight: Shape, gate: Shape, _up: object, down: Shape, *_: object, **__: object
) -> int:
    return 2 * math.prod(index) * down[2] * (2 * gate[2] + down[1])


def _moe_backward_flops(*shapes: Any, **_: object) -> int:  # noqa: ANN401
    x, index, _weight, _gate, up, down, _activation, wanted = shapes[2:10]
    of_x, _of_weight, of_gate, of_up, of_down = (wanted >> number & 1 for number in range(5))
    first_layers = 2 * of_x + (2 * of_gate if up is None else of_gate + of_up)
    return int(2 * math.prod(index) * down[2] * (first_layers * x[1] + (1 + of_down) * down[1]))


def _packed_moe_flops(*shapes: Any, **_: object) -> int:  # noqa: ANN401
    x, index, _weight, first, _metadata, down, _down_metadata, experts = shapes[:8]
    return int(math.prod(index) * (first[0] // experts) * (2 * x[1] + down[0] // experts))


register_flop_formula(torch.ops.warpgemm._grouped_outer)(_grouped_outer_flops)
register_flop_formula(torch.ops.warpgemm._moe)(_moe_flops)
register_flop_formula(torch.ops.warpgemm._moe_backward)(_moe_backward_flops)
register_flop_formula(torch.ops.warpgemm._packed_moe)(_packed_moe_flops)
