"""Running sums and products along rays. Rendering needs none of them, so they are plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from myop.compat.nerfacc._offsets import longest, offsets_of, places_of, rays_of


def _scan(
    values: Tensor, packed_info: Tensor | None, indices: Tensor | None, product: bool, exclusive: bool
) -> Tensor:
    identity = int(product)
    if packed_info is None and indices is None:
        if exclusive:
            values = functional.pad(values, (1, 0), value=identity)[..., :-1]
        return values.cumprod(-1) if product else values.cumsum(-1)

    offsets = offsets_of(values, packed_info, indices)
    places = places_of(offsets, rays_of(offsets, len(values)))
    if exclusive:
        values = values.roll(1).where(places > 0, identity)
    # Each round doubles the samples that a result covers (Hillis and Steele 1986). Nothing is divided or
    # subtracted, so a zero has an exact gradient, and one ray cannot disturb another.
    combine = torch.mul if product else torch.add
    for power in range(max(longest(offsets) - 1, 0).bit_length()):
        values = combine(values, values.roll(2**power).where(places >= 2**power, identity))
    return values


def inclusive_sum(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    return _scan(inputs, packed_info, indices, product=False, exclusive=False)


def exclusive_sum(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    return _scan(inputs, packed_info, indices, product=False, exclusive=True)


def inclusive_prod(
    inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    return _scan(inputs, packed_info, indices, product=True, exclusive=False)


def exclusive_prod(
    inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    return _scan(inputs, packed_info, indices, product=True, exclusive=True)
