"""`python -m warpgemm tune`: fits the planner to this GPU, finds where our products beat PyTorch's, and stores both."""

import itertools
import sys
import tempfile
import time
from collections import defaultdict
from statistics import geometric_mean

import torch
from torch import Tensor
from torch.hub import tqdm  # type: ignore[attr-defined]

from warpgemm import _C
from warpgemm._runtime import profile
from warpgemm._runtime.profile import BANDS, Profile
from warpgemm._tuning import comparison, fitting, sweep
from warpgemm._tuning.fitting import Rates, Timed

_NOISE_ELEMENTS = 2**28
_SWEEP_SECONDS, _FIT_SECONDS = 90, 45  # a slower GPU or CPU does less in that time
_CANDIDATES = 8
_HELD_OUT_LAYERS = ((3072, 1024), (2048, 5632))
_LEAST_GAIN = 0.01  # in the regret on the held-out layers, for which the built-in rates are given up

Ratios = dict[tuple[str, int | None], list[float]]


def _problems() -> list[sweep.Problem]:
    """In an order of which any first part covers all the rows."""
    works = itertools.cycle([work for group in comparison.BANDED.values() for work in group])
    layers = [*_HELD_OUT_LAYERS[:1], *comparison.LAYERS, *_HELD_OUT_LAYERS[1:]]
    return [
        sweep.Problem(next(works), rows, *layer, is_held_out=layer in _HELD_OUT_LAYERS)
        for _, layer, rows in itertools.product(range(3), layers, comparison.ROWS)
    ]


def _time_kernels(noise: Tensor, code: sweep.Code) -> list[Timed]:
    problems, timed, deadline = _problems(), [], time.monotonic() + _SWEEP_SECONDS
    with tqdm(total=len(problems), desc="timing our kernels") as bar:
        for problem in problems:
            if len(choices := sweep.likeliest(problem, code, _CANDIDATES)) > 1 and time.monotonic() < deadline:
                timed.append(Timed(problem, sweep.measure(problem.dense_call(), choices, noise), code))
            bar.update(1)
    return timed


def _fit(timed: list[Timed]) -> tuple[Rates, str]:
    """The rates to use, and a sentence about them."""
    fitted, held_out = ([one for one in timed if one.problem.is_held_out == kind] for kind in (False, True))
    if not (fitted and held_out):
        return _C._rates(), "The planner keeps its built-in rates: this GPU leaves it no choice of kernels."
    print("fitting the planner", file=sys.stderr)
    rates = fitting.fit(fitted, deadline=time.monotonic() + _FIT_SECONDS)
    before, after = (fitting.mean_regret(held_out, each) for each in (_C._rates(), rates))
    is_better = after < before - _LEAST_GAIN
    return rates if is_better else _C._rates(), (
        f"On held-out layers the planner's choice is {before:.1%} slower than our best kernel, and {after:.1%} after "
        f"fitting. It {'takes the fitted' if is_better else 'keeps its built-in'} rates."
    )


def _compare(noise: Tensor) -> Ratios:
    comparisons, ratios = list(comparison.comparisons(noise)), defaultdict(list)
    with tqdm(total=len(comparisons), desc="comparing with PyTorch's") as bar:
        for one in comparisons:
            ratios[one.kind, one.band].append(one.ratio())
            bar.update(1)
    return dict(ratios)


def wins_of(ratios: Ratios) -> dict[str, list[bool]]:
    """As a profile holds them."""
    return {
        kind: [comparison.is_win(ratios.get((kind, band)) or ratios[kind, None]) for band in range(BANDS)]
        for kind in _C._PRODUCT_KINDS
    }


def table(ratios: Ratios) -> str:
    """A line for each kind of product, and a column for each band of rows."""

    def cell(own: list[float]) -> str:
        return f"{geometric_mean(own):.2f}{'*' if comparison.is_win(own) else ' '}"

    lines = [["rows", *(f"to {rows} " for rows in _C._BAND_ROWS), "more "]]
    for kind in _C._PRODUCT_KINDS:
        lines.append([kind, *(cell(own) for (name, _), own in ratios.items() if name == kind)])
    text = [(f"{first:<16}" + "".join(f"{one:>9}" for one in cells)).rstrip() for first, *cells in lines]
    return "\n".join(["PyTorch's time over ours. Where there is a star, our product will run.", *text])


def _measure(gpu: str, code: sweep.Code) -> Profile:
    dtype = torch.bfloat16 if code[2] >= _C.Arch.Sm80 else torch.float16
    noise = torch.empty(_NOISE_ELEMENTS, device="cuda", dtype=dtype).normal_(0, 0.2)
    Profile.winning_everywhere(gpu, _C._rates()).apply()
    rates, remark = _fit(_time_kernels(noise, code))
    Profile.winning_everywhere(gpu, rates).apply()
    ratios = _compare(noise)
    print(table(ratios), remark, sep="\n")
    return Profile(gpu, rates, wins_of(ratios))


def tune() -> str | None:
    """Of the current GPU. Returns why it could not, if so; an earlier profile then stays."""
    if not torch.cuda.is_available():
        return "tune measures a GPU, and none was found"
    gpu, code = _C._describe_gpu(torch.cuda.current_device())
    if code is None:
        return f"this build has no code for the {gpu}; rebuild warpgemm on this machine"
    try:
        profile.path().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=profile.path().parent).close()  # so that it fails before measuring
        print(f"Measuring the {gpu}. Nothing else should run on it.")
        _measure(gpu, code).store()
    except OSError as error:
        return f"the profile cannot be stored: {error}. Set WARPGEMM_CACHE to a folder that can be written"
    except torch.OutOfMemoryError:
        return "the GPU ran out of memory; tune needs 4 GiB of it"
    finally:
        _C._set_profile(None)
    profile.load()
    print(f"Stored {profile.path()}, which later runs on this kind of GPU will use.")
    return None
