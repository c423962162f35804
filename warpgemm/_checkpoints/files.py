"""A checkpoint's tensors, read one at a time. Every error names the file and the tensor."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Files:
    """The safetensors files of one model. It reads them without mapping them, so they never stay in memory."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.folder = str(Path(paths[0]).parent)
        self._place = paths[0] if len(paths) == 1 else self.folder
        self._files: dict[str, tuple[str, Any]] = {}  # for each key
        for path in paths:
            try:
                file: Any = (
                    safetensors.safe_open(path, "pt", backend="pread") if path.endswith(".safetensors") else None
                )
            except FileNotFoundError:
                raise ValueError(f"warpgemm: {path} is missing, though the index of the shards names it") from None
            except safetensors.SafetensorError as error:
                raise ValueError(f"warpgemm: {path} is cut short or damaged: {error}") from None
            self._files.update(dict.fromkeys(file.keys() if file else (), (path, file)))

    @property
    def keys(self) -> Collection[str]:
        """Of all the files."""
        return self._files.keys()

    def nbytes(self, key: str) -> int:
        """From the header, whose names for dtypes hold their bits."""
        bits = re.search(r"\d+", self._files[key][1].get_slice(key).get_dtype())
        return math.prod(self.shape(key)) * (int(bits[0]) if bits else 8) // 8

    def shape(self, key: str) -> tuple[int, ...]:
        """From the header."""
        return tuple(self._files[key][1].get_slice(key).get_shape())

    def has_8_bits(self, key: str) -> bool:
        """From the header."""
        return bool(self._files[key][1].get_slice(key).get_dtype().startswith(("F8", "I8", "U8")))

    def read(self, key: str, expert: int | None = None) -> Tensor:
        """All of it, or one matrix of a stack."""
        if key not in self._files:
            raise self.error(key, "is missing")
        file = self._files[key][1]
        tensor: Tensor = file.get_tensor(key) if expert is None else file.get_slice(key)[expert]
        return tensor

    def error(self, key: str, cause: str) -> ValueError:
        """To be raised."""
        return ValueError(f"warpgemm: {self._files[key][0] if key in self._files else self._place}: {key} {cause}")


@dataclass(frozen=True)
class StoredWeight:
    """The tensors that stand for one matrix of the model. Their keys are known by what follows the layer's name."""

    files: Files
    name: str  # that the dense weight has, or would have, in the files
    shape: tuple[int, int]  # that the model needs, as [out_features, in_features]
    dtype: torch.dtype
    device: torch.device
    expert: int | None = None  # if each tensor is a stack of the experts'

    @property
    def layer(self) -> str:
        """Its name in the files."""
        return self.name.removesuffix(".weight")

    def key(self, part: str) -> str:
        """A stack of experts is a parameter, and no layer, so there the part "weight" is its own name."""
        return self.name + part.removeprefix("weight") if part.startswith("weight") else f"{self.layer}.{part}"

    def has(self, part: str) -> bool:
        """Whether the files do."""
        return self.key(part) in self.files.keys

    def read(self, part: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """On the model's device. Raises unless it has one of the dtypes and one of the shapes."""
        tensor = self.files.read(self.key(part), self.expert)
        if tensor.dtype not in dtypes:
            raise self.error(part, f"is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if tensor.shape not in shapes:
            needs = f"a weight of {list(self.shape)} with these settings needs {list(shapes[0])}"
            raise self.error(part, f"has shape {list(tensor.shape)}, but {needs}")
        return tensor.to(self.device)

    def read_scales(self, part: str, *shapes: tuple[int, ...]) -> Tensor:
        """In float32. A byte is a power of two."""
        stored = self.read(part, (*FLOATS[:3], torch.float8_e8m0fnu, torch.uint8), *shapes)
        scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
        if not scales.isfinite().all():
            raise self.error(part, "holds NaN or an infinity")
        return scales

    def error(self, part: str, cause: str) -> ValueError:
        """To be raised."""
        return self.files.error(self.key(part), cause)
