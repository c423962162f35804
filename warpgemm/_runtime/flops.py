"""Tells `FlopCounterMode` the cost of the private ops, which are what the public ones decompose into.

As for PyTorch's own ops, only the products count. A sparse one counts as if it were dense.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from warpgemm._runtime.native import PRODUCTS, Product


def _flops(products: Sequence[Product], *shapes: Any, **_: object) -> int:  # noqa: ANN401
    made = [one for one in products if shapes[one.b] is not None and (one.only_if is None or shapes[one.only_if])]
    return sum(2 * math.prod(shapes[one.a]) * shapes[one.b][-2] for one in made)


for _op, _products in PRODUCTS.items():
    register_flop_formula(_op.overloadpacket)(functools.partial(_flops, _products))
