"""Draws layers' shapes at random from a seed, so that figures can come from shapes that nobody tuned for."""

import math
import random

# The fewest and the most rows of each band.
BANDS = {"few_rows": (1, 64), "middle_rows": (65, 1024), "many_rows": (1025, 16384), "backward": (256, 16384)}
MODEL_WIDTHS = (512, 8192)
FACTORS = (0.25, 5.0)  # a layer's other side over the model's width
SIDE_MULTIPLE = 64

PUBLISHED_SEED = 1001  # the planner must never be fitted to this seed's shapes
FITTING_SEEDS = (1, 2, 3, 4)


def _log_uniform(generator: random.Random, low: float, high: float) -> float:
    # Only `random()` is promised to give the same sequence in every release of Python.
    return low * math.pow(high / low, generator.random())


def _shape(generator: random.Random, fewest_rows: int, most_rows: int) -> tuple[int, int, int]:
    rows = min(int(_log_uniform(generator, fewest_rows, most_rows + 1)), most_rows)
    width = _log_uniform(generator, *MODEL_WIDTHS)
    sides = width, width * _log_uniform(generator, *FACTORS)
    n, k = (round(side / SIDE_MULTIPLE) * SIDE_MULTIPLE for side in sides)
    return (rows, n, k) if generator.random() < 0.5 else (rows, k, n)


def draw(band: str, count: int, seed: int) -> list[tuple[int, int, int]]:
    """The first `count` shapes (M, N, K) of the sequence that the band and the seed select."""
    if band not in BANDS:
        raise ValueError(f"band {band!r} is unknown; the bands are {', '.join(BANDS)}")
    if count < 0:
        raise ValueError(f"count must not be negative, but is {count}")
    generator = random.Random(f"{band} {seed}")
    return [_shape(generator, *BANDS[band]) for _ in range(count)]
