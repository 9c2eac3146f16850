"""What is special to spherical_harmonics."""

import functools
import math

import numpy as np
import pytest
import torch

import myop
from helpers import FLOATS, assert_matches_float64, dtype_name
from myop import reference

pytestmark = pytest.mark.kernel


def test_the_first_harmonics_by_hand(device):
    x, y, z = 0.5, -2, 3  # which is not normalised
    expected = [0.2821, -0.4886 * y, 0.4886 * z, -0.4886 * x, 1.0925 * x * y, -1.0925 * y * z, 0.3154 * 26]
    found = myop.spherical_harmonics(torch.tensor([x, y, z], device=device), 3)
    assert found[:7].tolist() == pytest.approx(expected, rel=1e-4)


def test_they_are_orthonormal(device):
    """Gauss-Legendre quadrature is exact for these products."""
    z, weights = (torch.from_numpy(array)[:, None] for array in np.polynomial.legendre.leggauss(8))
    angles, radii = torch.arange(16).double() * math.pi / 8, (1 - z * z).sqrt()
    directions = torch.stack([radii * angles.cos(), radii * angles.sin(), z.expand(8, 16)], 2)
    values = myop.spherical_harmonics(directions.to(device), 8).cpu()
    products = torch.einsum("abi,abj,ab->ij", values, values, weights.expand(8, 16) * math.pi / 8)
    torch.testing.assert_close(products, torch.eye(64).double(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("degree", range(1, 9))
@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_every_degree(device, degree, dtype):
    directions = torch.nn.functional.normalize(torch.randn(3, 45, 3), dim=2).to(device, dtype)
    ours, theirs = (functools.partial(of.spherical_harmonics, degree=degree) for of in (myop, reference))
    assert_matches_float64(ours, theirs, [directions], 1 if dtype.itemsize == 2 else 2)
