"""A sweep for the examples to read."""

import numpy as np


def striped_ground(count=3000):
    """A KITTI sweep whose reflectance changes smoothly from place to place."""
    xyz = np.random.default_rng(0).uniform([-10, -10, -1.8], [10, 10, -1.7], (count, 3))
    return np.column_stack([xyz, (1 + np.sin(xyz[:, 0])) / 2]).astype(np.float32)
