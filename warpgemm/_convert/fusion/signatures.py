"""Binds a call's arguments to a method's parameters: faster than `inspect`, and in a way that Dynamo can trace."""

import inspect
import types
from dataclasses import dataclass
from typing import Any

from warpgemm._convert.fusion.bytecode import only_passes_on, reads_variable

REQUIRED = Ellipsis  # in the place of a default


@dataclass(frozen=True)
class Signature:
    """The named parameters after `self`. The first `positional` of them may be passed by position."""

    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    positional: int
    ignores_other_keywords: bool  # the method has `**kwargs`, and never reads them
    passes_on_keywords: bool  # it has `**kwargs`, and only hands them to other calls
    reads_other_arguments: bool  # it has `*args` or `**kwargs`, and does more with them

    @classmethod
    def of(cls, function: types.FunctionType) -> "Signature":
        """Of a method."""
        parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[1:]
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        are_read = {one.kind: reads_variable(function.__code__, one.name) for one in parameters if one not in named}
        keywords = next((one.name for one in parameters if one.kind == one.VAR_KEYWORD), "")
        passes_on = are_read.get(inspect.Parameter.VAR_KEYWORD, False) and only_passes_on(function.__code__, keywords)
        return cls(
            tuple(one.name for one in named),
            tuple(REQUIRED if one.default is one.empty else one.default for one in named),
            sum(one.kind != one.KEYWORD_ONLY for one in named),
            not are_read.get(inspect.Parameter.VAR_KEYWORD, True),
            passes_on,
            sum(are_read.values()) > passes_on,
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """A value for each parameter, and then any keywords to pass on; or None if the call is wrong or passes more."""
        given, others = len(args), {}
        if given > self.positional:
            return None
        for name in kwargs:
            if name in self.names[:given]:
                return None
            if name not in self.names:
                others[name] = kwargs[name]
        if others and not (self.ignores_other_keywords or self.passes_on_keywords):
            return None
        for number in range(given, len(self.names)):
            value = kwargs.get(self.names[number], self.defaults[number])
            if value is REQUIRED:
                return None
            args += (value,)
        return (*args, others) if self.passes_on_keywords else args
