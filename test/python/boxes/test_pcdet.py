"""myop.compat.pcdet."""

import numpy as np
import pytest
import torch

import myop
from boxes.rows import random_boxes
from helpers import assert_close
from myop.compat._install import ORIGINALS
from myop.compat.pcdet import _built, iou3d_nms_utils, roiaware_pool3d_utils, roipoint_pool3d_utils
from myop.compat.pcdet import pointnet2_stack as stack
from recorded import assert_every_call_matches


def test_matches_openpcdet(device, data_folder):
    def drop_in(name):
        return getattr(myop.compat.pcdet, ORIGINALS["pcdet"].modules[name].removeprefix("pcdet."))

    assert assert_every_call_matches(data_folder / "conformance" / "pcdet.npz", device, drop_in) == 29


def test_ious_are_constants(device):
    boxes = random_boxes(5).to(device, torch.float32).requires_grad_()
    aligned = iou3d_nms_utils.boxes_aligned_iou3d_gpu(boxes, boxes)
    assert_close(aligned, torch.ones(5, 1))
    assert not aligned.requires_grad
    assert not iou3d_nms_utils.boxes_iou3d_gpu(boxes, boxes).requires_grad


def test_shared_areas(device):
    boxes = torch.tensor([[0.0, 0, 0, 4, 2, 1, 0], [1, 1, 9, 4, 2, 0, 0], [0] * 7], device=device)
    areas = torch.empty(1, 3, device=device)
    _built.boxes_overlap_bev_gpu(boxes[:1], boxes, areas)
    assert_close(areas, torch.tensor([[8.0, 3, 0]]))


def test_nms_swallows_a_configuration(device):
    boxes = torch.tensor([[x, 0, 0, 1, 1, 0, 0] for x in (0.0, 0.1, 5, 9)], device=device)
    scores = torch.tensor([3.0, 4, 2, 1], device=device)
    kept, nothing = iou3d_nms_utils.nms_gpu(boxes, scores, 0.5, pre_maxsize=3, NMS_TYPE="nms_gpu")
    assert (kept.tolist(), nothing) == ([1, 2], None)
    assert iou3d_nms_utils.nms_normal_gpu(boxes, scores, 0.5, NMS_THRESH=0.5)[0].tolist() == [1, 2, 3]


def test_augmentation_may_pass_arrays():
    boxes = np.array([[0.0, 0, 0, 2, 2, 2, 0]])
    points = np.array([[0, 0, 1.005], [1.005, 0, 0], [1.015, 0, 0]])[::-1]
    inside = roiaware_pool3d_utils.points_in_boxes_cpu(points, boxes)
    assert (inside.dtype, inside.tolist()) == (np.int32, [[0, 1, 0]])
    assert boxes[0, 3] == 2
    assert isinstance(roiaware_pool3d_utils.points_in_boxes_cpu(points, torch.tensor(boxes)), torch.Tensor)
    assert iou3d_nms_utils.boxes_bev_iou_cpu(boxes, boxes[:0]).shape == (1, 0)


@pytest.mark.parametrize(
    ("width", "empty"), [(0.5, [[0]]), (0.3, [[1]]), ([0.5, 0, 0], [[0]]), ([0, 9, 9], [[1]])]
)
def test_the_pooling_width_is_a_number_or_three(device, width, empty):
    points, boxes = (
        torch.tensor([[[1.2, 0, 0]]], device=device),
        torch.tensor([[[0.0, 0, 0, 2, 2, 2, 0]]], device=device),
    )
    assert roipoint_pool3d_utils.RoIPointPool3d(4, width)(points, points, boxes)[1].tolist() == empty


def test_a_stack_may_end_with_an_empty_cloud(device):
    xyz, centres = torch.ones(2, 3, device=device), torch.ones(2, 3, device=device)
    counts, centre_counts = torch.tensor([[2, 0], [1, 1]], dtype=torch.int32, device=device)
    index, empty = stack.ball_query(1.0, 3, xyz, counts, centres, centre_counts)
    assert (index.tolist(), empty.tolist()) == ([[0, 1, 0], [0, 0, 0]], [False, True])
    assert stack.grouping_operation(xyz, counts, index, centre_counts)[:, 0, 0].tolist() == [1, 0]
    assert stack.QueryAndGroup(1.0, 3)(xyz, counts, centres, centre_counts, xyz)[0].sum((1, 2)).tolist() == [
        9,
        0,
    ]
    index = stack.three_nn(centres, centre_counts, xyz, counts)[1]
    assert stack.three_interpolate(xyz, index, xyz)[:, 0].tolist() == [3, 0]


def test_an_index_beyond_its_cloud_is_refused():
    with pytest.raises(IndexError, match="index must lie in"):
        stack.grouping_operation(
            torch.ones(4, 1), torch.tensor([2, 2]), torch.tensor([[2], [0]]), torch.tensor([1, 1])
        )


def test_what_is_lacking_is_named():
    with pytest.raises(AttributeError, match="has no 'vector_pool_with_voxel_query_op'"):
        _ = stack.vector_pool_with_voxel_query_op
