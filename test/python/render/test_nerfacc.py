"""The drop-in for nerfacc."""

import math

import numpy as np
import pytest
import torch

import myop
from helpers import assert_close
from myop.compat import nerfacc
from myop.compat.nerfacc import RayIntervals
from myop.compat.nerfacc.estimators.prop_net import get_proposal_requires_grad_fn

BOX = [-1, -1, -1, 1, 1, 1]


@pytest.fixture
def recorded(data_folder, device):
    def load(case):
        with np.load(data_folder / "conformance" / "nerfacc.npz") as file:
            names = [key for key in file if key.startswith(f"{case}.") and not key.endswith(".config")]
            return {key.partition(".")[2]: torch.from_numpy(file[key]).to(device) for key in names}

    return load


@pytest.mark.parametrize("name", ["importance", "importance_one_bin", "importance_packed"])
def test_importance_sampling_matches(recorded, name):
    case = recorded(name)
    edges = RayIntervals(case["vals"], case.get("packed_info"))
    intervals, samples = nerfacc.importance_sampling(edges, case["cdfs"], case["samples"].shape[1])
    assert_close(intervals.vals, case["intervals"])
    assert_close(samples.vals, case["samples"])


@pytest.mark.parametrize("name", ["searchsorted", "searchsorted_packed"])
def test_searchsorted_matches(recorded, name):
    case = recorded(name)
    inputs = [
        RayIntervals(case[key], case.get(f"{key}_packed_info")) for key in ("sorted_sequence", "values")
    ]
    torch.testing.assert_close(nerfacc.searchsorted(*inputs), (case["ids_left"], case["ids_right"]))


@pytest.mark.parametrize("given", ["packed_info", "ray_indices", "batched"])
def test_weights_match(recorded, given):
    case = recorded(f"alpha_{given}")
    alphas = case["alphas"].requires_grad_()
    found = nerfacc.render_weight_from_alpha(alphas, **{key: case[key] for key in [given] if key in case})
    torch.autograd.backward(found, (case["grad_weights"], case["grad_trans"]))
    assert_close(found[0], case["weights"])
    assert_close(found[1], case["trans"])
    right = (alphas != 1) | (given == "batched")
    torch.testing.assert_close(alphas.grad[right], case["grad_alphas"][right], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["traverse", "traverse_levels"])
def test_traverse_grids_matches(recorded, name):
    case = recorded(name)
    inputs = [case[key] for key in ("rays_o", "rays_d", "binaries", "aabbs", "near_planes", "far_planes")]
    intervals, samples, _ = nerfacc.traverse_grids(*inputs, 0.03)
    for attribute in ("vals", "packed_info", "ray_indices"):
        assert_close(getattr(samples, attribute), case[f"samples_{attribute}"])
    # The original repeats an edge where a ray grazes an empty cell between two samples.
    for side in ("is_left", "is_right"):
        ours, theirs = getattr(intervals, side), case[f"intervals_{side}"]
        assert_close(intervals.vals[ours], case["intervals_vals"][theirs])
        assert_close(intervals.ray_indices[ours], case["intervals_ray_indices"][theirs])
    assert torch.equal(intervals.packed_info, nerfacc.pack_info(intervals.ray_indices, 48))


def rays_at_origin(count, device):
    origins = 3 * torch.nn.functional.normalize(torch.randn(count, 3, device=device), dim=1)
    return origins, torch.nn.functional.normalize(torch.rand_like(origins) - 0.5 - origins, dim=1)


def test_a_limited_traversal_goes_on_from_where_it_stopped(device):
    rays = rays_at_origin(20, device)
    grid = torch.rand(1, 4, 4, 4, device=device) < 0.5, torch.tensor([BOX], device=device).float()
    whole = nerfacc.traverse_grids(*rays, *grid, step_size=1 / 16)[1]
    near, alive, parts = None, None, []
    while alive is None or alive.any():
        _, samples, near = nerfacc.traverse_grids(*rays, *grid, near, None, 1 / 16, 0.0, 5, True, alive)
        alive = samples.packed_info[:, 1] == 5
        parts.append(samples.vals + 10 * samples.ray_indices[samples.is_valid])
    assert len(parts) > 3
    assert_close(torch.cat(parts).sort().values, whole.vals + 10 * whole.ray_indices)


def test_a_ray_from_inside_a_box_enters_it_behind(device):
    origins = torch.tensor([[0.5, 0, 0], [-3, 0, 0], [-3, 1.5, 0], [3, 0, 0]], device=device)
    directions = torch.tensor([[1.0, 0, 0]] * 4, device=device)
    boxes = torch.tensor([BOX, [2 * side for side in BOX]], device=device).float()
    t_mins, t_maxs, hits = nerfacc.ray_aabb_intersect(origins, directions, boxes, far_plane=4.5, miss_value=9)
    assert t_mins.tolist() == [[-1.5, -2.5], [2, 1], [9, 1], [9, 9]]
    assert t_maxs.tolist() == [[0.5, 1.5], [4, 4.5], [9, 4.5], [9, 9]]
    assert torch.equal(hits, t_mins != 9)


@pytest.mark.parametrize("name", ["inclusive_sum", "exclusive_sum", "inclusive_prod", "exclusive_prod"])
def test_a_packed_scan_is_that_of_each_ray(device, name):
    counts = [3, 0, 1, 17, 0]
    rays = torch.repeat_interleave(torch.tensor(counts, device=device))
    values = torch.rand(21, device=device).index_fill(0, rays.new_tensor([9]), 0).requires_grad_()
    scan = getattr(nerfacc, name)
    expected = torch.cat([scan(ray) for ray in values.split(counts)])
    by_hand = {
        "inclusive_sum": [2, 5],
        "exclusive_sum": [0, 2],
        "inclusive_prod": [2, 6],
        "exclusive_prod": [1, 2],
    }
    assert scan(torch.tensor([2.0, 3])).tolist() == by_hand[name]
    for found in (scan(values, indices=rays), scan(values, nerfacc.pack_info(rays, 5))):
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(t.sum(), values, retain_graph=True)[0] for t in (found, expected)))


def test_rendering_is_volume_render_packed_or_not(device):
    starts = torch.rand(4, 6, device=device).cumsum(1)
    sigmas, rgbs, rays = (
        3 * torch.rand_like(starts),
        torch.rand(4, 6, 3, device=device),
        torch.arange(24, device=device) // 6,
    )
    flat = starts.flatten(), starts.flatten() + 0.1
    offsets = torch.arange(0, 25, 6, device=device)
    color, opacity, depth, weights = myop.volume_render(sigmas.flatten(), rgbs.flatten(0, 1), *flat, offsets)
    expected = color + 0.5 * (1 - opacity[:, None]), opacity[:, None], (depth / opacity)[:, None]
    packed = nerfacc.rendering(
        *flat, rays, 4, lambda *_: (rgbs.flatten(0, 1), sigmas.flatten()), render_bkgd=0.5
    )
    batched = nerfacc.rendering(
        starts, starts + 0.1, rgb_alpha_fn=lambda *_: (rgbs, -(-0.1 * sigmas).expm1()), render_bkgd=0.5
    )
    for *found, extras in (packed, batched):
        torch.testing.assert_close((*found, extras["weights"].flatten()), (*expected, weights))
    assert_close(
        nerfacc.accumulate_along_rays(weights, None, rays, 6)[:, 0], torch.cat([opacity, 0 * opacity[:2]])
    )
    assert_close(
        nerfacc.distortion(weights, *flat, rays, 4)[:, 0], myop.distortion_loss(weights, *flat, offsets)
    )


def test_samples_out_of_order_are_summed_but_not_weighed():
    weights, rays = torch.tensor([1.0, 2, 4]), torch.tensor([1, 0, 1])
    assert nerfacc.accumulate_along_rays(weights, weights[:, None], rays, 2).tolist() == [[4], [17]]
    with pytest.raises(RuntimeError, match="ray_indices must be sorted"):
        nerfacc.render_weight_from_alpha(torch.ones(3), None, rays, 2)
    with pytest.raises(RuntimeError, match="each ray must start where the last one ends"):
        nerfacc.render_weight_from_alpha(torch.ones(3), torch.tensor([[1, 2], [0, 1]]))


def test_the_occupancy_estimator_learns_a_ball_and_stops_at_its_surface(device):
    estimator = nerfacc.OccGridEstimator(BOX, 16, levels=2).to(device)
    assert list(estimator.state_dict()) == ["resolution", "aabbs", "occs", "binaries"]
    origins, _ = rays_at_origin(30, device)
    rays = origins, -origins / 3
    assert len(estimator.sampling(*rays)[0]) == 0
    for step in range(0, 400, 16):
        estimator.update_every_n_steps(step, lambda x: 1.0 * (x.norm(dim=1, keepdim=True) < 0.5))
    _, t_starts, t_ends = estimator.sampling(*rays, render_step_size=0.01, stratified=True)
    assert 2.25 < t_starts.min() < 2.5
    assert 3.5 < t_ends.max() < 3.75
    indices, t_starts, t_ends = estimator.sampling(
        *rays, lambda starts, *_: 500.0 * (starts > 2.505), render_step_size=0.01, alpha_thre=0.01
    )
    assert indices.bincount().tolist() == [2] * 30
    assert t_starts[:2].tolist() == pytest.approx([2.51, 2.52], abs=1e-4)


def test_cells_that_no_camera_sees_stay_empty(device):
    estimator = nerfacc.OccGridEstimator(BOX, 3).to(device)
    lens = torch.tensor([[[10.0, 0, 1], [0, 10, 1], [0, 0, 1]]], device=device)
    pose = torch.tensor([[[1.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, -3]]], device=device)
    estimator.mark_invisible_cells(lens, pose, 2, 2, near_plane=2.5)
    estimator.update_every_n_steps(0, lambda x: torch.ones_like(x[:, 0]))
    assert estimator.binaries.nonzero().tolist() == [[0, 1, 1, 1], [0, 1, 1, 2]]


@pytest.mark.parametrize("sampling_type", ["uniform", "lindisp"])
def test_a_proposal_learns_where_the_wall_is(device, sampling_type):
    logits = torch.zeros(16, 1, 1, device=device, requires_grad=True)
    estimator = nerfacc.PropNetEstimator(torch.optim.Adam([logits], 0.3)).to(device)

    def proposal(t_starts, t_ends):
        t = (t_starts + t_ends)[..., None] / 4 - 1.5
        return myop.bilinear_grid(logits, t.expand(-1, -1, 2), "border")[..., 0].exp()

    shares = []
    for _ in range(40):
        t_starts, t_ends = estimator.sampling([proposal], [32], 16, 8, 1.0, 5.0, sampling_type, True, True)
        transmittance, _ = nerfacc.render_transmittance_from_density(t_starts, t_ends, 30.0 * (t_starts > 3))
        assert math.isfinite(estimator.update_every_n_steps(transmittance, True))
        shares.append(((t_starts > 2.7) & (t_starts < 3.7)).float().mean())
    assert shares[0] < 0.2 < 0.6 < shares[-1]


def test_the_proposals_are_trained_less_and_less_often():
    is_due = get_proposal_requires_grad_fn(target=3, num_steps=6)
    assert [step for step in range(16) if is_due(step)] == [1, 3, 7, 11, 15]
