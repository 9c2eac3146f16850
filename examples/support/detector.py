"""Finds cars with a backbone like SECOND's (Yan et al. 2018) and a centre head (Yin et al. 2021)."""

import math

import torch
from torch import Tensor, nn

import myop
from myop.nn import SparseConv, SparseModule, SparseSequential, SparseTensor, SubmanifoldConv
from support.streets import MIN_HITS, REACH, Scenes

VOXEL = 0.2
HEIGHT = 4.0  # of the grid, above and below the sensor
STRIDE = 4
CAR = (4.3, 1.85, 1.7)
SPREAD = 0.9  # of the peak at a car's centre, in metres
WIDTH = 64


def _normalised(layer: SparseModule, channels: int) -> list[nn.Module]:
    return [layer, nn.BatchNorm1d(channels), nn.ReLU(inplace=True)]


class Residual(SparseModule):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.layers = SparseSequential(
            *_normalised(SubmanifoldConv(WIDTH, WIDTH, (1, 3, 3), dilation, bias=False), WIDTH)
        )

    def forward(self, input: SparseTensor) -> SparseTensor:
        return input.with_features(input.features + self.layers(input).features)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shape = [round(2 * side / VOXEL) for side in (HEIGHT, REACH, REACH)]
        self.backbone = SparseSequential(
            *_normalised(SubmanifoldConv(4, 16, 3, bias=False), 16),
            *_normalised(SparseConv(16, 32, 2, stride=2, bias=False), 32),
            *_normalised(SubmanifoldConv(32, 32, 3, bias=False), 32),
            *_normalised(SparseConv(32, WIDTH, 2, stride=2, bias=False), WIDTH),
            *_normalised(SubmanifoldConv(WIDTH, WIDTH, 3, bias=False), WIDTH),
            # To the view from above, and then outwards, since a LiDAR sees a car's sides and not its centre.
            *_normalised(SparseConv(WIDTH, WIDTH, (self.shape[0] // STRIDE, 1, 1), bias=False), WIDTH),
            *_normalised(SparseConv(WIDTH, WIDTH, (1, 3, 3), padding=(0, 1, 1), bias=False), WIDTH),
            *(Residual(dilation) for dilation in (1, 2, 1, 1)),
        )
        scores = nn.Linear(WIDTH, 9)
        nn.init.zeros_(scores.weight)
        scores.bias.data = torch.tensor([-4.0] + [0] * 8)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), scores)

    def forward(self, points: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each site from above: its cloud, its x and y, and a logit followed by an encoded box."""
        bounds = [-REACH, -REACH, -HEIGHT, REACH, REACH, HEIGHT]
        indices, _, order, ends = myop.voxelize(points, [VOXEL] * 3, bounds, offsets)
        means = myop.segment_reduce(points, ends, "mean", order)
        within = (means / VOXEL).frac().add(1).frac() - 0.5
        features = torch.cat([within, torch.ones_like(means[:, :1])], 1)
        out = self.backbone(SparseTensor(features, indices, self.shape, len(offsets) - 1))
        sites = (out.indices[:, 2:].flip(1) + 0.5) * (VOXEL * STRIDE) - REACH
        return out.indices[:, 0].long(), sites, self.head(out.features)


def encode(boxes: Tensor, sites: Tensor) -> Tensor:
    """A box looks the same after half a turn, so its heading is doubled."""
    sizes = torch.stack([boxes[:, 3 + axis] / CAR[axis] for axis in range(3)], 1).log()
    doubled = 2 * boxes[:, 6:]
    return torch.cat([boxes[:, :2] - sites, boxes[:, 2:3] + 1, sizes, doubled.cos(), doubled.sin()], 1)


def decode(codes: Tensor, sites: Tensor) -> Tensor:
    sizes = torch.stack([codes[:, 3 + axis].clamp(-2, 2).exp() * CAR[axis] for axis in range(3)], 1)
    # While the two numbers are small, an IoU's gradient to their angle would drown all the others.
    headings = codes[:, 7:].atan2(codes[:, 6:7]).detach() / 2
    return torch.cat([codes[:, :2] + sites, codes[:, 2:3] - 1, sizes, headings], 1)


def loss(model: Detector, scenes: Scenes) -> Tensor:
    """Each site answers for its nearest car, and counts the more the nearer it is to that car's centre."""
    clouds, sites, out = model(scenes.points, scenes.offsets)
    batch, count = scenes.hits.shape
    cars, numbers = scenes.cars.flatten(0, 1), torch.arange(batch + 1, device=sites.device)
    centres = nn.functional.pad(cars[:, :2], [0, 1]).where(scenes.hits.reshape(-1, 1) >= MIN_HITS, math.nan)
    site_offsets = torch.searchsorted(clouds, numbers)
    dist2, nearest = myop.knn(
        centres, nn.functional.pad(sites, [0, 1]), 1, None, numbers * count, site_offsets
    )
    heat = (-dist2[:, 0] / (2 * SPREAD**2)).exp()

    near = (heat > 0.05).nonzero()[:, 0]
    truth, codes, weights = cars[nearest[near, 0]], out[near, 1:], heat[near]
    iou = myop.box_iou3d(decode(codes, sites[near]), truth, aligned=True)
    errors = (codes - encode(truth, sites[near])).abs().sum(1) + 1 - iou
    # The quality focal loss (Li et al. 2020). A score also says how well its box fits.
    target = heat.index_put((near,), weights * iou.detach().sqrt())
    focal = nn.functional.binary_cross_entropy_with_logits(out[:, 0], target, reduction="none")
    focal = focal * (out[:, 0].sigmoid() - target).square()
    return (4 * focal.sum() + (weights * errors).sum()) / weights.sum().clamp(min=1)


@torch.no_grad()
def detect(model: Detector, points: Tensor, max_centres: int) -> tuple[Tensor, Tensor]:
    """The boxes [M, 7] in one cloud and their scores, the best first."""
    _, sites, out = model(points, torch.tensor([0, len(points)], device=points.device))
    scores, best = out[:, 0].sigmoid().topk(min(max_centres, len(out)))
    boxes = decode(out[best, 1:], sites[best])
    kept = myop.nms_bev(boxes, scores, 0.05)
    return boxes[kept], scores[kept]
