"""Random changes to the arguments of a call. Some make it wrong, and some only unusual."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers import FLOATS

# The large ones turn into small or negative int32s. As sizes they lie beyond any address space: a machine
# that overcommits would grant mere terabytes, and then run out while they are written.
INTEGERS = [-(2**63), -1, 0, 1, 2, 3, 5, 8, 33, 2**58 + 1, 2**58 + 2**31, 2**62, 2**63 - 1]
REALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 1e-300, 1e-45, 1e-30, 0.5, 1.0, 1e30, -3e38, 1e300]
TYPES = [*FLOATS, torch.int32, torch.int64, torch.uint8, torch.bool, torch.complex64]
LENGTHS = [0, 0, 1, 1, 2, 3, 4, 7, 8, 17, 33, 65]


def _resized(tensor, dim, length):
    if tensor.shape[dim] == 0:
        return tensor
    return tensor.index_select(dim, torch.arange(length) % tensor.shape[dim])


def _wrong_shape(tensor, rng):
    if tensor.dim() == 0 or rng.random() < 0.3:
        return rng.choice([tensor[None], tensor.flatten(), tensor.new_zeros(())])
    return _resized(tensor, rng.randrange(tensor.dim()), rng.choice(LENGTHS))


def _wrong_type(tensor, rng):
    return (tensor.real if tensor.is_complex() else tensor).to(rng.choice(TYPES))


def _odd_strides(tensor, rng):
    order = rng.sample(range(tensor.dim()), tensor.dim())
    strides, step = [0] * tensor.dim(), rng.choice([1, 1, 2])
    for dim in order:
        strides[dim] = step
        step *= max(tensor.shape[dim], 1) + rng.choice([0, 0, 1])
    offset = rng.randrange(4)
    copy = tensor.new_zeros(step + offset).as_strided(tensor.shape, strides, offset).copy_(tensor)
    if order and tensor.numel() and rng.random() < 0.3:
        return copy.narrow(order[0], 0, 1).expand_as(copy)
    return copy


def _wild_values(tensor, rng):
    if tensor.is_floating_point():
        pool = torch.tensor(REALS, dtype=torch.float64)
    else:
        beyond = int(tensor.real.double().nan_to_num().clamp(0, 999).max()) + 1 if tensor.numel() else 0
        pool = torch.tensor([*INTEGERS, beyond, 2**31 - 1, -(2**31)])
    pool = pool[rng.sample(range(len(pool)), rng.choice([1, 1, 3]))].to(tensor.dtype)
    chosen = torch.rand(tensor.shape) < rng.choice([2 / max(tensor.numel(), 1), 0.3, 1])
    return torch.where(chosen, pool[torch.randint(len(pool), tensor.shape)], tensor)


def _damaged_one(kind, value, tensors, rng):
    if isinstance(kind, torch.OptionalType):
        if value is not None and rng.random() < 0.2:
            return None
        kind = kind.getElementType()
    if isinstance(kind, torch.TensorType):
        if value is None:
            return rng.choice(tensors)
        return rng.choice([_wrong_shape, _wrong_type, _odd_strides, _wild_values, _wild_values])(value, rng)
    if isinstance(kind, torch.ListType):
        values = list(value or [])
        if not values or rng.random() < 0.2:
            return rng.choice([[], values[1:], values + values[:1]])
        position = rng.randrange(len(values))
        values[position] = _damaged_one(kind.getElementType(), values[position], tensors, rng)
        return values
    if isinstance(kind, torch.BoolType):
        return not value
    if isinstance(kind, torch.StringType):
        return rng.choice(["", "zeros", "border"])
    return rng.choice(REALS if isinstance(kind, torch.FloatType) else INTEGERS)


def _resized_everywhere(arguments, tensors, rng):
    """Sizes that agreed still do, so the call has a chance to get past the checks."""
    old = rng.choice([size for tensor in tensors for size in tensor.shape] or [0])
    new = rng.choice(LENGTHS)

    def resized(value):
        if isinstance(value, list):
            return [
                new if type(item) is int and item == old and len(value) > 2 else resized(item)
                for item in value
            ]
        for dim in range(value.dim()) if torch.is_tensor(value) else ():
            value = _resized(value, dim, new) if value.shape[dim] == old else value
        return value

    return [resized(argument) for argument in arguments]


def _retyped_everywhere(arguments, tensors, rng):
    old = rng.choice(tensors).dtype
    new = rng.choice(FLOATS) if old.is_floating_point else torch.int32 if old == torch.int64 else old
    return tree_map_only(torch.Tensor, lambda t: t.to(new) if t.dtype == old else t, arguments)


def tensors_in(arguments):
    return [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]


def damaged(schema, arguments, rng):
    arguments = list(arguments)
    for _ in range(rng.choice([1, 2, 2, 3, 4])):
        tensors = tensors_in(arguments) or [torch.zeros(1)]
        if rng.random() < 0.4:
            change = rng.choice([_resized_everywhere, _resized_everywhere, _retyped_everywhere])
            arguments = change(arguments, tensors, rng)
        else:
            position = rng.randrange(len(arguments))
            arguments[position] = _damaged_one(
                schema.arguments[position].type, arguments[position], tensors, rng
            )
    return arguments


def moved(arguments, device):
    """With their strides and offsets, which Tensor.to would tidy."""

    def move(tensor):
        whole = tensor.new_empty(0).set_(tensor.untyped_storage())
        return whole.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, move, arguments)


def describe(arguments):
    return tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", arguments)
