"""What is special to alpha_weights, accumulate_rays and resample_rays."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import myop
from helpers import assert_close, assert_equal, assert_matches_float64, derivatives
from myop import reference

pytestmark = pytest.mark.kernel

ray_lengths = st.lists(st.sampled_from([0, 1, 2, 3, 5, 31, 127, 128, 129, 700]), min_size=1, max_size=40)


def offsets_of(lengths, device):
    return functional.pad(torch.tensor(lengths, device=device).cumsum(0), (1, 0))


def test_the_gradient_is_exact_at_an_opaque_sample(device):
    alphas = torch.tensor([0.3, 1, 0.5], device=device, requires_grad=True)
    colors, offsets = torch.tensor([[0.1], [0.9], [0.2]], device=device), offsets_of([3], device)
    myop.accumulate_rays(myop.alpha_weights(alphas, offsets)[0], colors, offsets).sum().backward()
    assert alphas.grad.tolist() == pytest.approx([-0.8, 0.56, 0], abs=1e-6)


@given(lengths=ray_lengths, channels=st.sampled_from([0, 1, 2, 3, 4, 5, 33]), wide=st.booleans())
def test_any_rays(device, lengths, channels, wide):
    def render(module):
        def function(alphas, values, offsets):
            weights, transmittance = module.alpha_weights(alphas, offsets)
            return module.accumulate_rays(weights, values, offsets), weights, transmittance

        return function

    torch.manual_seed(len(lengths))
    alphas = (torch.rand(sum(lengths)) ** 20).masked_fill(torch.rand(sum(lengths)) < 0.003, 1)
    inputs = [
        t.to(device, torch.float64 if wide else None) for t in (alphas, torch.randn(len(alphas), channels))
    ]
    assert_matches_float64(render(myop), render(reference), [*inputs, offsets_of(lengths, device)], 1)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_wild_alpha_stays_on_its_ray(device, value):
    offsets, alphas = offsets_of([5, 2, 300, 1, 9] * 2000, device), torch.rand(634_000, device=device) / 50
    tame = derivatives(myop.alpha_weights, [alphas.clone(), offsets], 1)
    alphas[100] = value
    found = derivatives(myop.alpha_weights, [alphas, offsets], 1)
    for part in (slice(7), slice(307, None)):
        assert_equal([t[part] for t in found], [t[part] for t in tame])
    assert not found[1][101:307].isfinite().any()


def test_a_long_thin_ray_does_not_drift(device):
    alphas = torch.full([10**6], 1e-6, device=device)
    assert myop.alpha_weights(alphas, offsets_of([10**6], device))[1][-1].item() == pytest.approx(
        1 / math.e, rel=1e-5
    )


def test_alphas_weigh_as_their_densities_do(device):
    offsets, starts = offsets_of([40, 0, 200], device), torch.arange(240.0, device=device)
    sigmas = torch.rand_like(starts) / 20
    expected = myop.volume_render(sigmas, starts[:, None], starts, starts + 1, offsets)[3]
    assert_close(myop.alpha_weights(1 - (-sigmas).exp(), offsets)[0], expected)


def test_resampling_by_hand(device):
    edges, cdf = torch.tensor([[[0, 1, 2, 4.0]] * 2, [[0, 0.25, 0.25, 1], [3, 3, 3, 3]]], device=device)
    new_edges, samples = myop.resample_rays(edges, cdf, 4)
    assert samples.flatten().tolist() == pytest.approx([0.5, 7 / 3, 3, 11 / 3, 3, 3, 3, 3])
    assert new_edges[0].tolist() == pytest.approx([0, 17 / 12, 8 / 3, 10 / 3, 4])
    assert myop.resample_rays(edges, cdf, 1)[0].tolist() == [[0, 4], [0, 4]]


@given(
    rays=st.integers(1, 40),
    bins=st.sampled_from([1, 2, 3, 31, 64, 257]),
    count=st.sampled_from([1, 2, 29, 30, 31, 96]),
    jittered=st.booleans(),
)
def test_any_cdf(device, rays, bins, count, jittered):
    torch.manual_seed(rays)
    edges, masses = torch.rand(2, rays, bins + 1, dtype=torch.float64, device=device)
    inputs = edges.cumsum(1), (masses * (masses > 0.4)).cumsum(1), count, edges[:, 0] if jittered else None
    found = myop.resample_rays(*inputs)
    for ours, theirs in zip(found, reference.resample_rays(*inputs), strict=True):
        assert_close(ours, theirs)
    assert (found[0].diff() >= 0).all()


def test_samples_stay_on_the_ray_whatever_the_cdf(device):
    edges = torch.arange(20.0, device=device).expand(50, 20)
    samples = myop.resample_rays(edges, 1e30 * torch.randn(50, 20, device=device), 33)[1]
    assert 0 <= samples.min() < samples.max() <= 19
