"""What a caller of `from_pretrained` has asked for, on its way through transformers to our loader."""

from dataclasses import dataclass

from warpgemm._checkpoints.methods import Method
from warpgemm._convert.conversion import Filter
from warpgemm._convert.packing import Packing


@dataclass(frozen=True)
class Request:
    """`method` is the checkpoint's, if its settings name one."""

    method: Method | None
    packing: Packing | None = None
    filter: Filter | None = None
    force: bool = False
    fuse_loss: bool = False
    may_be_other_task: bool = False  # since the caller has chosen the model's class

    def __deepcopy__(self, _memo: object) -> "Request":
        return self
