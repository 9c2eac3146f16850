"""sobel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from helpers import FLOATS, assert_close, assert_matches_float64
from myop import reference

pytestmark = pytest.mark.kernel


def test_a_ramp_by_hand(device):
    ramp = 3 * torch.arange(4.0, device=device) + 4 * torch.arange(3.0, device=device)[:, None]
    edges = myop.sobel(ramp)
    assert edges[1, 1:3].tolist() == [40, 40]
    assert edges[0, 0].item() == 20


def test_equals_a_padded_convolution(device):
    image = torch.rand(2, 1, 30, 41, dtype=torch.float64, device=device)
    across = image.new_tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1), mode="replicate")
    slopes = torch.nn.functional.conv2d(padded, torch.stack([across, across.T])[:, None])
    assert_close(myop.sobel(image), slopes.norm(dim=1, keepdim=True))


def test_a_flat_image_has_no_edges_and_no_gradient(device):
    image = torch.full((9, 12), 1e7 / 3, device=device, requires_grad=True)
    edges = myop.sobel(image)
    assert not edges.any()
    assert not torch.autograd.grad(edges.sum(), image)[0].any()


@given(
    planes=st.integers(0, 3),
    height=st.integers(0, 40),
    width=st.integers(0, 40),
    dtype=st.sampled_from(FLOATS),
)
def test_any_small_sizes(device, planes, height, width, dtype):
    torch.manual_seed(0)
    # Few levels, so that some slopes are 0.
    image = torch.randint(3, (planes, height, width)).to(device, dtype)
    assert_matches_float64(myop.sobel, reference.sobel, [image], 1)
