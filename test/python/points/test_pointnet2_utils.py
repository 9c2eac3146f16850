"""myop.compat.pointnet2_utils and pointnet2_modules."""

import math
import re

import pytest
import torch

import myop
from helpers import assert_close, load_case, reloaded_script
from myop.compat import pointnet2_modules as modules
from myop.compat import pointnet2_utils as utils


def test_matches_pointnet2_ops(device, data_folder):
    case = load_case(data_folder, "pointnet2", device)
    points, queries = case["points"], case["queries"]
    count = case["farthest"].shape[1]
    assert_close(utils.furthest_point_sample(points, count), case["farthest"].int())
    assert_close(myop.farthest_point_sample(points, count), case["farthest"].long())
    assert_close(utils.ball_query(float(case["radius"]), 16, points, queries), case["ball"].int())
    distance, index = utils.three_nn(points, queries)
    assert_close(index, case["three_nn_index"].int())
    assert_close(distance, case["three_nn_distance"])


def test_points_at_the_origin_are_skipped_unless_told(device):
    xyz = torch.tensor([[[x, 0, 0] for x in (0.01, 1, -0.02, 1.01)]], device=device)
    assert utils.furthest_point_sample(xyz, 4).tolist() == [[0, 3, 1, 0]]
    assert utils.furthest_point_sample(xyz, 4, skip_origin=False).tolist() == [[0, 3, 2, 1]]


def test_a_cloud_that_was_padded_with_copies_repeats_its_first_point(device):
    xyz = torch.tensor([[[x, 0.0, 0] for x in (1, 9, 5, 2) * 3]], device=device)
    assert utils.furthest_point_sample(xyz, 7).tolist() == [[0, 1, 2, 3, 0, 0, 0]]


def test_no_index_is_negative(device):
    xyz = torch.tensor([[[9.0, 0, 0], [1, 0, 0]]], device=device)
    centres = torch.tensor([[[1.0, 0, 0], [5, 0, 0]]], device=device)
    assert utils.BallQuery.apply(0.5, 2, xyz, centres).tolist() == [[[1, 1], [0, 0]]]
    distance, index = utils.ThreeNN.apply(centres[:, :1].requires_grad_(), xyz)
    assert (distance.tolist(), index.tolist()) == ([[[0, 8, math.inf]]], [[[1, 0, 0]]])
    assert not distance.requires_grad
    assert index.dtype == torch.int32


def test_features_have_their_channels_first(device):
    features = torch.randn(2, 5, 9, device=device, requires_grad=True)
    index = torch.randint(9, (2, 4, 3), dtype=torch.int32, device=device)
    weights = torch.rand(2, 4, 3, device=device, requires_grad=True)
    grouped = torch.stack([features[b][:, index[b]] for b in range(2)])
    for ours, expected in [
        (utils.grouping_operation(features, index), grouped),
        (utils.gather_operation(features, index[..., 0]), grouped[..., 0]),
        (utils.three_interpolate(features, index, weights), (grouped * weights[:, None]).sum(-1)),
    ]:
        assert ours.is_contiguous()
        assert_close(ours, expected)
        assert_close(
            *(
                torch.autograd.grad(out.square().sum(), features, retain_graph=True)[0]
                for out in (ours, expected)
            )
        )


@pytest.mark.parametrize("prepare", [lambda module: module, reloaded_script], ids=["eager", "script"])
def test_grouping_modules(device, prepare):
    xyz, features = torch.rand(2, 50, 3, device=device), torch.randn(2, 4, 50, device=device)
    centres = xyz[:, :6]
    index = utils.ball_query(0.3, 8, xyz, centres)
    offsets = utils.grouping_operation(xyz.mT, index) - centres.mT[..., None]
    grouped = utils.grouping_operation(features, index)
    assert_close(
        prepare(utils.QueryAndGroup(0.3, 8))(xyz, centres, features), torch.cat([offsets, grouped], 1)
    )
    assert_close(prepare(utils.QueryAndGroup(0.3, 8))(xyz, centres), offsets)
    assert_close(prepare(utils.QueryAndGroup(0.3, 8, use_xyz=False))(xyz, centres, features), grouped)
    with pytest.raises(Exception, match="needs features"):
        prepare(utils.QueryAndGroup(0.3, 8, use_xyz=False))(xyz, centres)

    assert_close(prepare(utils.GroupAll())(xyz, None, features), torch.cat([xyz.mT, features], 1)[:, :, None])
    assert_close(prepare(utils.GroupAll(use_xyz=False))(xyz, None, features), features[:, :, None])
    assert_close(prepare(utils.GroupAll())(xyz, None), xyz.mT[:, :, None])


def test_an_empty_cloud_gives_zeros(device):
    xyz, features, centres = (torch.ones(size, device=device) for size in [(1, 0, 3), (1, 2, 0), (1, 4, 3)])
    index = utils.three_nn(centres, xyz)[1]
    for found, size in [
        (utils.gather_operation(features, utils.furthest_point_sample(xyz, 4)), (1, 2, 4)),
        (utils.grouping_operation(features, utils.ball_query(1.0, 5, xyz, centres)), (1, 2, 4, 5)),
        (utils.three_interpolate(features, index, centres), (1, 2, 4)),
        (utils.QueryAndGroup(1.0, 5, use_xyz=False)(xyz, centres, features), (1, 2, 4, 5)),
    ]:
        assert_close(found, torch.zeros(size))


@pytest.mark.parametrize("size", [[1, 9, 4], [9, 3]])
def test_a_wrong_shape_is_named(size):
    with pytest.raises(RuntimeError, match=re.escape(f"xyz must be [B, N, 3], got {size}")):
        utils.furthest_point_sample(torch.rand(size), 2)


def test_set_abstraction(device):
    widths = [4, 5, 6]
    layer = modules.PointnetSAModuleMSG(7, [0.3, 0.6], [4, 8], [widths, widths]).to(device)
    assert widths == [4, 5, 6]
    shapes = {
        name: list(value.shape) for name, value in layer.named_parameters() if name.startswith("mlps.1")
    }
    assert shapes == {
        "mlps.1.0.weight": [5, 7, 1, 1],
        "mlps.1.1.weight": [5],
        "mlps.1.1.bias": [5],
        "mlps.1.3.weight": [6, 5, 1, 1],
        "mlps.1.4.weight": [6],
        "mlps.1.4.bias": [6],
    }
    xyz, features = 1 + torch.rand(2, 50, 3, device=device), torch.randn(2, 4, 50, device=device)
    centres, pooled = layer(xyz, features)
    assert_close(centres[1], xyz[1, myop.farthest_point_sample(xyz[1], 7)])
    assert_close(pooled[:, 6:], layer.mlps[1](utils.QueryAndGroup(0.6, 8)(xyz, centres, features)).amax(3))

    whole = modules.PointnetSAModule([4, 2], bn=False, use_xyz=False).to(device)
    nothing, pooled = whole(xyz, features)
    assert nothing is None
    assert_close(pooled, whole.mlps[0][0](features[:, :, None]).relu().amax(3))


def test_feature_propagation(device):
    layer = modules.PointnetFPModule([2]).to(device)
    known = torch.tensor([[[x, 0.0, 0] for x in (1, 2, 4, 99)]], device=device)
    values, own = known[:, None, :, 0], torch.full((1, 1, 1), 5.0, device=device)
    assert_close(layer(0 * known[:, :1], known, own, values), torch.tensor([[[3 / 1.75], [5]]]))
    assert layer(known, None, None, own).tolist() == [[[5] * 4]]
