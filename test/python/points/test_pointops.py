"""myop.compat.pointops."""

import torch

from myop.compat import pointops
from recorded import assert_every_call_matches


def test_matches_pointops(device, data_folder):
    assert (
        assert_every_call_matches(data_folder / "conformance" / "pointops.npz", device, lambda _: pointops)
        == 12
    )


def test_results_are_float32_and_may_be_written(device):
    xyz, ends = torch.rand(9, 3, device=device), torch.tensor([4, 9], device=device)
    features = torch.randn(9, 2, dtype=torch.float16, device=device, requires_grad=True)
    grouped, index = pointops.knn_query_and_group(features, xyz, offset=ends, nsample=5, with_xyz=False)
    spread = pointops.interpolation(xyz, xyz, features, ends, ends)
    assert (grouped.dtype, spread.dtype, index.dtype) == (torch.float32, torch.float32, torch.int32)
    (grouped.mul_(2).sum() + spread.mul_(3).sum()).backward()
    torch.testing.assert_close(features.grad[:, 0].tolist(), [2 * 4 + 3.0] * 4 + [2 * 5 + 3.0] * 5)


def test_a_cloud_of_repeated_points_repeats_its_first(device):
    xyz = torch.tensor([[x, 0.0, 0] for x in (7, 1, 9, 1, 9)], device=device)
    ends = torch.tensor([1, 5], device=device)
    assert pointops.farthest_point_sampling(xyz, ends, ends).tolist() == [0, 1, 2, 1, 1]


def test_ends_and_batches(device):
    batch = pointops.offset2batch(torch.tensor([2, 2, 3], dtype=torch.int32, device=device))
    assert (batch.dtype, batch.tolist()) == (torch.int64, [0, 0, 2])
    assert pointops.batch2offset(batch).tolist() == [2, 2, 3]
