"""The profile that `python -m warpgemm tune` stores, and that each later process reads as it imports warpgemm."""

import json
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

from warpgemm import _C
from warpgemm._runtime import cache
from warpgemm._runtime.native import SOURCE_DIGEST

FORMAT = 1
BANDS = len(_C._BAND_ROWS) + 1
_FURTHEST = 1000  # that a rate can plausibly lie from the built-in one, as a factor


@dataclass(frozen=True)
class Profile:
    """What has been measured on one kind of GPU."""

    gpu: str  # its name, and the code that it runs
    rates: dict[str, float]  # of the planner's cost model
    wins: dict[str, list[bool]]  # for each kind of product and each band of rows: whether ours is the faster

    @staticmethod
    def winning_everywhere(gpu: str, rates: dict[str, float]) -> "Profile":
        """One under which our kernels multiply everything."""
        return Profile(gpu, rates, {kind: [True] * BANDS for kind in _C._PRODUCT_KINDS})

    def apply(self) -> None:
        """For the whole process. The library ignores it on any other GPU, with one warning."""
        bits = {kind: sum(win << band for band, win in enumerate(wins)) for kind, wins in self.wins.items()}
        _C._set_profile((self.gpu, self.rates, bits))

    def store(self) -> None:
        """At `path()`."""
        record = {"format": FORMAT, "library": SOURCE_DIGEST, **asdict(self)}
        cache.store(path(), json.dumps(record, indent=1).encode())


def path() -> Path:
    """Of the one profile."""
    return cache.folder() / "profile.json"


def _parse(contents: bytes) -> Profile:
    match json.loads(contents):
        case {"format": version} if version != FORMAT:
            raise ValueError(f"its format is {version!r}, and this release reads {FORMAT}")
        case {"format": _, "library": library} if library != SOURCE_DIGEST:
            raise ValueError("it was made with another build of warpgemm")
        case {"format": _, "library": _, "gpu": str(gpu), "rates": dict(rates), "wins": dict(wins)} if (
            gpu.isprintable()
        ):
            pass
        case _:
            raise ValueError("it lacks some of a profile's fields")
    built_in = _C._rates()
    for name, usual in built_in.items():
        if not isinstance(rate := rates.get(name), (int, float)) or not usual / _FURTHEST < rate < usual * _FURTHEST:
            raise ValueError(f"its rate {name} is {rate!r}")
    for kind in _C._PRODUCT_KINDS:
        if type(row := wins.get(kind)) is not list or list(map(type, row)) != [bool] * BANDS:
            raise ValueError(f"its results for {kind} are {row!r}")
    return Profile(gpu, {name: rates[name] for name in built_in}, {kind: wins[kind] for kind in _C._PRODUCT_KINDS})


def load() -> None:
    """Applies the stored profile, or none. One that cannot be used gets a warning."""
    _C._set_profile(None)
    try:
        _parse(path().read_bytes()).apply()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        warnings.warn(
            f"warpgemm ignores the profile {path()}: {error}. `python -m warpgemm tune` makes a new one.", stacklevel=2
        )
