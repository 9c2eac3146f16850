"""myop.compat.torch_cluster."""

import pytest
import torch

from helpers import NEEDS_TORCHSCRIPT
from myop.compat import torch_cluster

for_dimensions = pytest.mark.parametrize("dimensions", [1, 2, 3, 7])


def batch_of(sizes, device):
    return torch.repeat_interleave(torch.tensor(sizes, device=device))


def ranked(x, y, batch_x, batch_y, cosine=False):
    """For each row of y, the distances and rows of its cloud in x."""
    x, y = x.double(), y.double()
    distances = 1 - torch.cosine_similarity(y[:, None], x, 2) if cosine else (y[:, None] - x).norm(dim=2)
    clouds = [(batch_x == cloud).nonzero()[:, 0].tolist() for cloud in batch_y]
    return [[(row[i], i) for i in cloud] for row, cloud in zip(distances.tolist(), clouds, strict=True)]


def pairs(found):
    assert found.dtype == torch.int64
    return list(map(tuple, found.T.tolist()))


@for_dimensions
def test_searches(device, dimensions):
    batch_x, batch_y = batch_of([40, 0, 2, 30], device), batch_of([9, 2, 3, 5], device)
    x, y = (torch.rand(len(batch), dimensions, device=device).squeeze(1) for batch in (batch_x, batch_y))
    rows = ranked(x.view(72, -1), y.view(19, -1), batch_x, batch_y)
    assert pairs(torch_cluster.knn(x, y, 4, batch_x, batch_y)) == [
        (j, i) for j, row in enumerate(rows) for _, i in sorted(row)[:4]
    ]
    reach = 0.3 * dimensions**0.5
    assert pairs(torch_cluster.radius(x, y, reach, batch_x, batch_y, 5)) == [
        (j, i) for j, row in enumerate(rows) for i in [i for d, i in row if d < reach][:5]
    ]
    served = batch_y != 1
    assert torch_cluster.nearest(y[served], x, batch_y[served], batch_x).tolist() == [
        min(row)[1] for row in rows if row
    ]
    with pytest.raises(ValueError, match="no finite row in its cloud"):
        torch_cluster.nearest(y, x, batch_y, batch_x)


@pytest.mark.parametrize("dimensions", [3, 7])
@pytest.mark.parametrize("cosine", [False, True])
def test_graphs(device, dimensions, cosine):
    batch = batch_of([30, 1, 12], device)
    x = torch.randn(len(batch), dimensions, device=device)
    others = [
        [entry for entry in row if entry[1] != j] for j, row in enumerate(ranked(x, x, batch, batch, cosine))
    ]
    expected = [(i, j) for j, row in enumerate(others) for _, i in sorted(row)[:3]]
    assert pairs(torch_cluster.knn_graph(x, 3, batch, cosine=cosine)) == expected
    assert pairs(torch_cluster.knn_graph(x, 1, batch, True, "target_to_source", cosine)) == [
        (i, i) for i in range(43)
    ]
    expected = [(j, i) for j, row in enumerate(others) for _, i in row[:3]]
    assert (
        pairs(torch_cluster.radius_graph(x, 99.0, batch, max_num_neighbors=3, flow="target_to_source"))
        == expected
    )


@for_dimensions
def test_sampling(device, dimensions):
    line = torch.tensor([0.0, 1, 9, 4, 20, 21, 25], device=device)[:, None].expand(-1, dimensions)
    batch = batch_of([4, 0, 3], device)
    assert torch_cluster.fps(line, batch, random_start=False).tolist() == [0, 2, 4, 6]
    assert torch_cluster.fps(line, ratio=0.7, random_start=False, ptr=[0, 4, 7]).tolist() == [
        0,
        2,
        3,
        4,
        6,
        5,
    ]
    assert torch_cluster.fps(line, batch, torch.tensor([0.1, 1, 1]), False).tolist() == [0, 4, 6, 5]
    seen = {tuple(torch_cluster.fps(line, batch).tolist()) for _ in range(60)}
    assert {picks[:2] for picks in seen} == {(0, 2), (1, 2), (2, 0), (3, 2)}
    assert {picks[2:] for picks in seen} == {(4, 6), (5, 6), (6, 4)}


@pytest.mark.parametrize("dimensions", [3, 7])
def test_a_huge_cap_costs_only_what_the_balls_hold(device, dimensions):
    x = torch.arange(400.0, device=device)[:, None].expand(-1, dimensions) / dimensions**0.5
    graph = torch_cluster.radius_graph(x, 140.5, max_num_neighbors=2**40)
    assert graph.shape[1] == 2 * sum(400 - gap for gap in range(1, 141))
    assert torch_cluster.knn(x, x[:1], 2**40).shape == (2, 400)


def test_grid_cluster(device):
    pos = torch.tensor([[0.0, 0], [11, 9], [2, 8], [2, 2], [8, 3]], device=device)
    size = pos.new_tensor([5, 5])
    assert torch_cluster.grid_cluster(pos, size).tolist() == [0, 5, 3, 0, 1]
    assert torch_cluster.grid_cluster(
        pos, size, pos.new_tensor([-5, 0]), pos.new_tensor([19, 19])
    ).tolist() == [1, 8, 6, 1, 2]


@pytest.mark.parametrize("dimensions", [3, 7])
def test_no_rows_and_bad_batches(dimensions):
    x = torch.rand(4, dimensions)
    assert (
        torch_cluster.knn(torch.empty(0), x, 2).shape == torch_cluster.radius(x, x[:0], 1.0).shape == (2, 0)
    )
    assert torch_cluster.fps(x[:0]).shape == torch_cluster.grid_cluster(x[:0], x[0]).shape == (0,)
    with pytest.raises(ValueError, match="batch must be sorted"):
        torch_cluster.knn_graph(x, 2, torch.tensor([0, 1, 0, 1]))
    with pytest.raises(ValueError, match="need both batch_x and batch_y"):
        torch_cluster.knn(x, x, 2, torch.tensor([0, 0, 1, 1]))
    with pytest.raises((ValueError, IndexError), match=r"must cover all 4 rows|must rise from 0"):
        torch_cluster.knn_graph(x, 2, torch.tensor([0, 0, 1, 1]), batch_size=1)


@NEEDS_TORCHSCRIPT
@pytest.mark.parametrize("dimensions", [3, 7])
def test_all_of_it_scripts(dimensions):
    x = torch.rand(20, dimensions)
    calls = {
        "fps": (None, 0.3, False),
        "knn_graph": (3,),
        "radius_graph": (0.9,),
        "knn": (-x, 2),
        "nearest": (-x,),
        "grid_cluster": (x[0],),
    }
    for name, arguments in calls.items():
        function = getattr(torch_cluster, name)
        assert torch.equal(torch.jit.script(function)(x, *arguments), function(x, *arguments))
