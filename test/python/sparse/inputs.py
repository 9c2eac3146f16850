"""Sites, and the sparse layers as plain calls."""

import math

import torch

import myop


def distinct_sites(count, shape, batch_size=2):
    """In a random order."""
    keys = torch.randperm(batch_size * math.prod(shape))[:count]
    return torch.stack(torch.unravel_index(keys, [batch_size, *shape]), 1).int()


def line(positions, device):
    return torch.tensor([[0, x] for x in positions], dtype=torch.int32, device=device).view(-1, 2)


def submanifold(features, weight, indices, shape, batch_size=1, **options):
    neighbors, plan = myop.submanifold_map(indices, shape, batch_size, list(weight.shape[1:-1]))
    return myop.sparse_conv(features, weight, neighbors, None, plan, **options)
