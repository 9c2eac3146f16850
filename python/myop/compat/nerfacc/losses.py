from torch import Tensor

import myop
from myop.compat.nerfacc._offsets import offsets_of


def distortion(weights: Tensor, t_starts: Tensor, t_ends: Tensor, ray_indices: Tensor, n_rays: int) -> Tensor:
    return myop.distortion_loss(weights, t_starts, t_ends, offsets_of(weights, None, ray_indices, n_rays))[
        :, None
    ]
