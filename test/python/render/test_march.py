"""What is special to ray_aabb and march_rays."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import myop
from helpers import assert_equal, reloaded_script
from myop import reference

pytestmark = pytest.mark.kernel

UNIT_BOX = [0.0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("origin", "direction", "expected"),
    [
        ((-1, 0, 0.5), (1, 0, 0), (1, 2)),
        ((-1, 0, 0.5), (1, -0.0, -0.0), (1, 2)),
        ((-1, 1, 1), (4, 0, 0), (0.25, 0.5)),
        ((0.5, 0.5, 0.5), (0, -1, 0), (0, 0.5)),
        ((-1, 1, 0.5), (1, -1, 0), (1, 1)),
        ((2, 0.5, 0.5), (1, 0, 0), (0, 0)),
        ((-1, 1.5, 0.5), (1, 0, 0), (0, 0)),
        ((0.5, 0.5, 0.5), (0, 0, 0), (0, 0)),
        ((0.5, 0.5, math.nan), (1, 0, 1), (0, 0)),
        ((0.5, 0.5, 0.5), (math.inf, 0, 0), (0, 0)),
        ((-math.inf, 0.5, 0.5), (1, 0, 0), (0, 0)),
    ],
)
def test_one_ray(device, origin, direction, expected):
    ray = [torch.tensor([vector], dtype=torch.float32, device=device) for vector in (origin, direction)]
    box = torch.tensor(UNIT_BOX, device=device)
    assert tuple(t.item() for t in myop.ray_aabb(*ray, box)) == expected
    full = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
    t_starts, *_ = myop.march_rays(*ray, full, box, 0.125)
    assert t_starts.tolist() == torch.arange(*expected, 0.125).tolist()


def test_a_flat_box_is_hit_and_an_inverted_one_is_not(device):
    ray = torch.tensor([[[0.5, 0.5, -2]], [[0, 0, 1]]], device=device)
    for box, expected in [([0.0, 0, 1, 1, 1, 1], [3, 3]), ([0.0, 0, 1, 1, 1, 0], [0, 0])]:
        assert [t.item() for t in myop.ray_aabb(*ray, torch.tensor(box, device=device))] == expected


def scene(seed, shape, share, rays=24):
    """In float64. The occupied cells come in lumps, with empty bricks between them."""
    torch.manual_seed(seed)
    lumps = torch.nn.functional.interpolate(torch.rand(1, shape[0], 7, 7, 7), shape[1:])[0] < share
    occupancy = lumps & (torch.rand(shape) < 0.7)
    box = torch.cat([-0.3 - torch.rand(3), 0.3 + torch.rand(3)]).double()
    origins = 1.5 * torch.randn(rays, 3, dtype=torch.float64)
    directions = torch.nn.functional.normalize(0.5 * torch.randn_like(origins) - origins, dim=1)
    return origins, directions * (0.7 + torch.rand(rays, 1)), occupancy, box


SCENES = {
    "seed": st.integers(0, 1000),
    "shape": st.tuples(st.integers(1, 3), *[st.sampled_from([1, 3, 16, 22, 64])] * 3),
    "share": st.sampled_from([0.02, 0.3, 1]),
    "cone_angle": st.sampled_from([0, 0, 1e-12, 1 / 256, 0.02, 3]),
}


@given(
    **SCENES,
    step=st.floats(0.01, 0.2),
    near=st.sampled_from([-1, 0, 0.7]),
    far=st.sampled_from([3, math.inf]),
)
def test_gives_the_samples_of_the_definition(device, seed, shape, share, cone_angle, step, near, far):
    inputs = scene(seed, shape, share)
    jitter = torch.rand(24, dtype=torch.float64)
    options = (step, near, far, cone_angle)
    found = myop.march_rays(*(t.to(device) for t in inputs), *options, jitter.to(device))
    torch.testing.assert_close([t.cpu() for t in found], reference.march_rays(*inputs, *options, jitter))


@given(**SCENES, step=st.floats(0.001, 0.05))
def test_skipping_loses_no_sample_in_float32(device, seed, shape, share, cone_angle, step):
    """A grid and its complement share out the samples of a full one, however each is rounded."""
    origins, directions, occupancy, box = (
        t.to(device, torch.float32 if t.is_floating_point() else None) for t in scene(seed, shape, share)
    )

    def samples(grid):
        t_starts, t_ends, ray_ids, offsets = myop.march_rays(
            origins, directions, grid, box, step, cone_angle=cone_angle
        )
        assert torch.equal(ray_ids, torch.arange(24, device=device).repeat_interleave(offsets.diff()))
        return list(zip(ray_ids.tolist(), t_starts.tolist(), t_ends.tolist(), strict=True))

    assert sorted(samples(occupancy) + samples(~occupancy)) == samples(torch.ones_like(occupancy))


def test_float32_is_close_to_float64(device):
    inputs = [t.float().double() if t.is_floating_point() else t for t in scene(0, (3, 64, 64, 64), 0.3, 300)]
    narrow = [t.to(device, torch.float32 if t.is_floating_point() else None) for t in inputs]
    for cone_angle in (0, 1 / 256):
        *_, ours = myop.march_rays(*narrow, 0.01, cone_angle=cone_angle)
        *_, exact = reference.march_rays(*inputs, 0.01, cone_angle=cone_angle)
        assert (ours.diff().cpu() - exact.diff()).abs().sum() <= 1e-3 * exact[-1]


def march_along_x(device, origin, step, **options):
    ray = torch.tensor([[[origin, 0.5, 0.5]], [[1, 0, 0]]], device=device)
    full = torch.ones(2, 2, 2, dtype=torch.bool, device=device)
    return myop.march_rays(*ray, full, torch.tensor(UNIT_BOX, device=device), step, **options)


def test_the_longest_ray(device):
    t_starts, t_ends, _, offsets = march_along_x(device, 0.0, 2**-20)
    assert offsets.tolist() == [0, 2**20]
    assert torch.equal(t_starts.cpu(), torch.arange(2**20) / 2**20)
    assert torch.equal(t_ends[:-1], t_starts[1:])


def test_a_step_that_is_too_small_is_refused(device):
    with pytest.raises(RuntimeError, match=r"myop::march_rays: step .* more than 2\^20 steps"):
        march_along_x(device, 0.0, 0.99 * 2**-20)
    for origin in (-1e6, -1e9):
        with pytest.raises(RuntimeError, match=r"myop::march_rays: step 0.001 is too small to change t"):
            march_along_x(device, origin, 1e-3)
    # Neither is a fault where the ray ends first, or the cone widens it.
    assert len(march_along_x(device, -1e6, 1e-3, far=100.0)[0]) == 0
    assert 1000 < len(march_along_x(device, 0.0, 1e-9, cone_angle=0.01)[0]) < 2000


def test_the_devices_agree_without_a_cone(device):
    inputs = [t.float() if t.is_floating_point() else t for t in scene(1, (2, 64, 22, 16), 0.3, 2000)]
    found = myop.march_rays(*(t.to(device) for t in inputs), 0.004)
    assert len(found[0]) > 10_000
    assert_equal([t.cpu() for t in found], myop.march_rays(*inputs, 0.004))


def _through_the_wrapper(origins, directions, occupancy, aabb):
    return myop.march_rays(origins, directions, occupancy, aabb, 0.1, cone_angle=0.1)


def _through_torch_ops(origins, directions, occupancy, aabb):
    return torch.ops.myop.march_rays(origins, directions, occupancy, aabb, 0.1, cone_angle=0.1)


@pytest.mark.parametrize("function", [_through_the_wrapper, _through_torch_ops])
def test_a_script_with_the_default_far_can_be_loaded(function):
    inputs = scene(0, (1, 4, 4, 4), 1)
    torch.testing.assert_close(reloaded_script(function)(*inputs), function(*inputs))


def test_each_ray_has_bounds_of_its_own(device):
    full = torch.ones(2, 2, 2, dtype=torch.bool, device=device)
    origins, directions = torch.zeros(4, 3, device=device), torch.eye(3, device=device)[[0, 1, 2, 0]]
    t_min, t_max = torch.tensor([[-1, 0, 0.45, math.nan], [0.3, 0.6, 9, 9]], device=device)
    t_starts, _, _, offsets = myop.march_rays(
        origins, directions, full, (-1, -1, -1, 1, 1, 1), 0.1, far=0.78, t_min=t_min, t_max=t_max
    )
    assert offsets.tolist() == [0, 3, 9, 12, 12]
    assert t_starts[9:].tolist() == pytest.approx([0.45, 0.55, 0.65])


def test_no_interval_is_empty_far_from_the_origin(device):
    origins, directions = torch.tensor([[[-1e4, 0, 0]], [[1, 0, 0]]], device=device)
    full = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
    t_starts, t_ends, _, _ = myop.march_rays(origins, directions, full, [-1, -1, -1, 1, 1, 1], 6e-4)
    assert (t_starts < t_ends).all()
    assert torch.equal(t_starts[1:], t_ends[:-1])
    assert (t_ends - t_starts).sum().item() == pytest.approx(2, abs=2e-3)


def test_a_box_of_numbers_keeps_their_precision(device):
    origins, directions = torch.tensor([[[-1.0, 0, 0]], [[1, 0, 0]]], device=device)
    box = (0.1, -1, -1, 0.7, 1, 1)
    assert myop.ray_aabb(origins.double(), directions, box)[0].item() == 1.1
    assert myop.ray_aabb(origins.half(), directions, box)[0].item() == pytest.approx(1.1)
