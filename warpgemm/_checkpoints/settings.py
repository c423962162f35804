"""A checkpoint's quantization settings, whose errors name the file and the setting."""

import re
from collections.abc import Mapping
from typing import Any

# ruff: noqa: ANN401 - a file may hold anything


class Settings:
    """One JSON object of them."""

    def __init__(self, values: Any, place: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"warpgemm: {place} is {values!r}, but must be a JSON object")
        self.values, self._place = values, place

    def __call__(self, *names: str, default: Any = None) -> Any:
        """The first of these that is set."""
        return next((self.values[name] for name in names if self.values.get(name) is not None), default)

    def inner(self, name: str) -> "Settings":
        """An object inside it, which is empty if it is not set."""
        return Settings(self(name, default={}), f"{self._place}.{name}")

    def overridden_by(self, other: "Settings") -> "Settings":
        """Errors name the other's place."""
        return Settings({**self.values, **other.values}, other._place)

    def choice(self, choices: tuple[Any, ...], *names: str, default: Any = None) -> Any:
        """Raises unless it is one of `choices`. Text may be in any case."""
        value = self(*names, default=default)
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            raise self.error(names, f"warpgemm runs only {' or '.join(map(repr, choices))}")
        return value

    def group_size(self, *names: str) -> int:
        """The columns that share a scale, where 0 is all of them."""
        size = self(*names, default=-1)
        if type(size) is not int or (size != -1 and (size <= 0 or size % 32 != 0)):
            raise self.error(names, "warpgemm runs only multiples of 32, or -1 for whole rows")
        return max(size, 0)

    def matches(self, name: str, pattern: str, layer: str) -> bool:
        """For a regular expression in that setting."""
        try:
            return re.match(pattern, layer) is not None
        except re.error as error:
            raise ValueError(f"warpgemm: {self._place}.{name} has the faulty pattern {pattern!r}: {error}") from None

    def error(self, names: tuple[str, ...], cause: str) -> ValueError:
        """To be raised."""
        name = next((name for name in names if name in self.values), names[0])
        return ValueError(f"warpgemm: {self._place}.{name} is {self(name)!r}, but {cause}")
