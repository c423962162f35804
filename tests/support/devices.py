"""Which kernels run here."""

import torch

from warpgemm import _C
from warpgemm._runtime.profile import Profile


def kernel_capability():
    """The GPU's, unless the driver must compile an older architecture's PTX for it. None without a GPU."""
    if not torch.cuda.is_available():
        return None
    own = torch.cuda.get_device_capability()
    built = [divmod(number, 10) for number, _ in _C._build_targets()]
    if any(one[0] == own[0] for one in built):
        return own
    return max((one for one in built if one < own), default=own)


def prefer_our_products():
    """They are tested on every GPU. tests/routes has the other route, and the defaults."""
    Profile.winning_everywhere(_C._describe_gpu(0)[0], _C._rates()).apply()
