"""What is special to volume_render and distortion_loss."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from helpers import as_leaves, assert_close, assert_matches_float64, deterministic, gradients, load_case
from myop import reference

pytestmark = pytest.mark.kernel

RESULTS = ("color", "opacity", "depth", "weights")
COUNTS = st.lists(
    st.sampled_from([0, 0, 0, 1, 2, 3, 4, 5, 31, 64, 127, 128, 129, 300]), min_size=1, max_size=12
)


def packed(counts, channels, device, dtype=torch.float32):
    """sigmas, colors, t_starts, t_ends and offsets, with gaps between the intervals."""
    counts = torch.as_tensor(counts)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    total = int(offsets[-1])
    position = torch.arange(total) - offsets[:-1].repeat_interleave(counts)
    t_starts = 2 + (position + torch.rand(total) / 2) / 64
    t_ends = t_starts + torch.rand(total) / 128
    sigmas = 600 * torch.rand(total) / counts.repeat_interleave(counts)
    return [
        *(t.to(device, dtype) for t in (sigmas, torch.rand(total, channels), t_starts, t_ends)),
        offsets.to(device),
    ]


def test_matches_nerfacc(device, data_folder):
    case = load_case(data_folder, "volume_render", device)
    leaves = [case["sigmas"].requires_grad_(), case["colors"].requires_grad_()]
    intervals = [case["t_starts"], case["t_ends"], case["offsets"]]
    results = myop.volume_render(*leaves, *intervals)
    grads = torch.autograd.grad(results, leaves, [case[f"grad_{name}"] for name in RESULTS])
    found = [*results, *grads, myop.distortion_loss(results[3], *intervals)]
    for ours, name in zip(found, [*RESULTS, "grad_sigmas", "grad_colors", "distortion"], strict=True):
        assert (ours - case[name]).norm() <= 1e-4 * case[name].norm()


@given(
    counts=COUNTS,
    channels=st.sampled_from([0, 1, 2, 3, 4, 5, 17, 70]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64]),
    min_transmittance=st.sampled_from([0, 0.5]),
)
def test_rays_of_any_length(device, counts, channels, dtype, min_transmittance):
    torch.manual_seed(len(counts))
    sigmas, colors, *intervals = packed(counts, channels, device, dtype)
    ours, theirs = (
        lambda *inputs, of=of: of.volume_render(*inputs, min_transmittance) for of in (myop, reference)
    )
    with deterministic():
        assert_matches_float64(ours, theirs, [sigmas, colors, *intervals], 1)
        assert_matches_float64(myop.distortion_loss, reference.distortion_loss, [sigmas / 600, *intervals], 1)


@pytest.mark.parametrize("longest", [3, 40, 5000])
def test_many_rays_give_what_each_does_alone(device, longest):
    """A GPU's warp takes several rays only where there are many."""
    counts = torch.randint(min(longest, 40) + 1, (40_000,)) * (torch.rand(40_000) < 0.5)
    counts[[0, 77, 78, -1]] = longest
    inputs = packed(counts, 3, device)
    offsets = inputs.pop()

    def run(first, last):
        leaves = as_leaves(t[offsets[first] : offsets[last]] for t in inputs)
        own = offsets[first : last + 1] - offsets[first]
        results = myop.volume_render(*leaves, own)
        results = [*results, myop.distortion_loss(results[3], *leaves[2:], own)]
        return [*results, *gradients(results, leaves, results)]

    with deterministic():
        parts = [run(first, first + 2000) for first in range(0, 40_000, 2000)]
        for whole, pieces in zip(run(0, 40_000), zip(*parts, strict=True), strict=True):
            assert_close(whole, torch.cat(pieces))


def test_a_ray_of_thousands(device):
    inputs = packed([3, 6000, 0, 1500], 3, device)
    assert_matches_float64(myop.volume_render, reference.volume_render, inputs, 1)
    _, _, *intervals = packed([2000], 0, device)
    weights = torch.rand(2000, device=device) / 1000
    assert_matches_float64(myop.distortion_loss, reference.distortion_loss, [weights, *intervals], 1)


def test_rounding_does_not_build_up_along_a_ray(device):
    count = 2**20
    edges = torch.arange(count + 1, device=device) / count
    sigmas, offsets = edges.new_full([count], 3.1), torch.tensor([0, count], device=device)
    weights = myop.volume_render(sigmas, sigmas[:, None], edges[:-1], edges[1:], offsets)[3]
    assert_close(count * weights, -count * torch.exp(-3.1 * edges.double()).diff())


@pytest.mark.parametrize("channels", [3, 7])
@pytest.mark.parametrize("result", range(4), ids=RESULTS)
def test_the_gradient_of_each_result_alone(device, result, channels):
    ours, theirs = (lambda *inputs, of=of: of.volume_render(*inputs)[result] for of in (myop, reference))
    with deterministic():
        assert_matches_float64(ours, theirs, packed([5, 0, 200], channels, device), 1)


@pytest.mark.parametrize("rays", [0, 3])
def test_rays_without_samples(device, rays):
    leaves = as_leaves(packed(torch.zeros(rays, dtype=torch.int64), 3, device))
    with deterministic():
        results = myop.volume_render(*leaves)
        results = [*results, myop.distortion_loss(results[3], *leaves[2:])]
        sum(result.sum() for result in results).backward()
    assert [tuple(result.shape) for result in results] == [(rays, 3), (rays,), (rays,), (0,), (rays,)]
    assert all(result.eq(0).all() for result in results)
    assert all(leaf.grad.shape == leaf.shape for leaf in leaves[:4])


def render_one_ray(device, sigmas, edges):
    """The weights, and the gradients of the sum of all results."""
    sigmas, edges = (torch.tensor(values, dtype=torch.float32, device=device) for values in (sigmas, edges))
    leaves = as_leaves([sigmas, torch.rand(len(sigmas), 3, device=device), edges[:-1], edges[1:]])
    results = myop.volume_render(*leaves, torch.tensor([0, len(sigmas)], device=device))
    return results[3], torch.autograd.grad(sum(result.sum() for result in results), leaves)


@pytest.mark.parametrize("opaque", [math.inf, 1e30, 3e38])
def test_an_opaque_sample(device, opaque):
    weights, grads = render_one_ray(device, [math.log(2), opaque, 1], [0, 1, 2, 3])
    assert weights.tolist() == pytest.approx([0.5, 0.5, 0])
    assert all(grad.abs().max() < 10 for grad in grads)


@pytest.mark.parametrize("sigma", [math.inf, math.nan, -math.inf, 5])
def test_an_interval_of_no_length_has_no_weight(device, sigma):
    weights, grads = render_one_ray(device, [math.log(2), sigma, math.log(2)], [0, 1, 1, 2])
    assert weights.tolist() == pytest.approx([0.5, 0, 0.25])
    assert all(grad.isfinite().all() for grad in grads)


def test_faint_and_deep_samples_keep_their_digits(device):
    sigmas = [1e-12, 1e-4, 0.24, 0.26, 30, 1, 1]
    weights, (to_sigmas, *_) = render_one_ray(device, sigmas, list(range(8)))
    thickness = torch.tensor(sigmas, dtype=torch.float64)
    expected = -torch.expm1(-thickness) * torch.exp(thickness - thickness.cumsum(0))
    torch.testing.assert_close(weights.cpu().double(), expected, rtol=1e-5, atol=0)
    assert 0 < to_sigmas[-1] < 1e-12


def test_a_negative_sigma_follows_the_formula(device):
    sigmas, *rest = packed([9, 150], 3, device)
    inputs = [sigmas - sigmas.median(), *rest]
    assert_matches_float64(myop.volume_render, reference.volume_render, inputs, 1)


def test_sigmas_and_colors_of_two_types(device):
    sigmas, colors, *intervals = packed([9, 4], 3, device)
    for types, promoted in [
        ((torch.float32, torch.float16), torch.float32),
        ((torch.bfloat16, torch.float16), torch.float32),
        ((torch.float16,) * 2, torch.float16),
    ]:
        inputs = [sigmas.to(types[0]), colors.to(types[1]), *intervals]
        assert [result.dtype for result in myop.volume_render(*inputs)] == [
            promoted,
            promoted,
            torch.float32,
            promoted,
        ]
        assert_matches_float64(myop.volume_render, reference.volume_render, inputs, 1)


def test_alphas_as_in_neus(device):
    """The recipe of the docs."""
    _, colors, t_starts, t_ends, offsets = packed([6], 3, device)
    alphas = torch.tensor([0, 0.3, 1e-6, 0.9, 1, 0.5], device=device, requires_grad=True)
    thickness = -torch.log1p(-alphas.clamp(max=1 - 1e-7))
    middle = (t_starts + t_ends) / 2
    color, _, depth, weights = myop.volume_render(
        thickness / (t_ends - t_starts), colors, t_starts, t_ends, offsets
    )

    plain = alphas * torch.nn.functional.pad(1 - alphas, (1, 0), value=1).cumprod(0)[:-1]
    torch.testing.assert_close([weights, color[0], depth[0]], [plain, plain @ colors, plain @ middle])
    ours, theirs = (torch.autograd.grad(total.sum(), alphas)[0] for total in (color, plain @ colors))
    torch.testing.assert_close(ours[alphas < 1], theirs[alphas < 1])


def test_distortion_far_from_the_camera(device):
    t_starts = 4096 + torch.arange(200, device=device) / 1024
    inputs = [
        torch.rand(200, device=device),
        t_starts,
        t_starts + 1 / 1024,
        torch.tensor([0, 200], device=device),
    ]
    assert_matches_float64(myop.distortion_loss, reference.distortion_loss, inputs, 1)


def test_falling_midpoints_give_nan_on_their_ray_alone(device):
    t = torch.tensor([1, 2, 3, 1, 3, 2, 1, 1 - 1e-7, 2], device=device)
    losses = myop.distortion_loss(torch.ones_like(t), t, t, torch.tensor([0, 3, 6, 9], device=device))
    assert losses.tolist() == pytest.approx([8, math.nan, 4], nan_ok=True)
