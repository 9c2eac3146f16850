"""The drop-in for torch_scatter, against loops over the groups."""

import pytest
import torch

from helpers import assert_close, assert_matches_float64, reloaded_script
from myop.compat import torch_scatter

REDUCTIONS = {"sum": torch.sum, "add": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
for_reductions = pytest.mark.parametrize("reduce", REDUCTIONS)


def by_loop(groups, reduce, dim):
    return torch.stack([REDUCTIONS[reduce if group.numel() else "sum"](group, dim) for group in groups], dim)


@for_reductions
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dim_size", [None, 7])
def test_scatter(device, reduce, dim, dim_size):
    index = torch.tensor([4, 0, 4, 2, 0, 4])
    assert_matches_float64(
        lambda src: torch_scatter.scatter(src, index.to(device), dim, dim_size=dim_size, reduce=reduce),
        lambda src: by_loop(
            [src.index_select(dim, (index == i).nonzero()[:, 0]) for i in range(dim_size or 5)], reduce, dim
        ),
        [torch.randn(6, 6, 6, device=device)],
        order=1,
    )


@for_reductions
@pytest.mark.parametrize("ends", [[0, 2, 2, 9], [1, 4, 7]])
@pytest.mark.parametrize("dim", [0, 1])
def test_segment_csr(device, reduce, ends, dim):
    indptr = torch.tensor(ends, device=device).view([1] * dim + [-1])
    assert_matches_float64(
        lambda src: torch_scatter.segment_csr(src, indptr, reduce=reduce),
        lambda src: by_loop(src.tensor_split(ends, dim)[1:-1], reduce, dim),
        [torch.randn(9, 9, 2, device=device)],
        order=1,
    )


def test_the_first_maximum_is_named_and_takes_the_gradient(device):
    src = torch.tensor([[-2.0, -1, -1, 5], [3, 3, 1, 0]], device=device, requires_grad=True)
    index = torch.tensor([[0, 0, 0, 2], [1, 1, 0, 0]], device=device)
    values, positions = torch_scatter.scatter_max(src, index)
    assert (values.tolist(), positions.tolist()) == ([[-1, 0, 5], [1, 3, 0]], [[1, 4, 3], [2, 0, 4]])
    assert torch.autograd.grad(values.sum(), src)[0].tolist() == [[0, 1, 0, 1], [1, 0, 1, 0]]


def test_out_takes_part(device):
    src, index = torch.tensor([1.0, 3, 8], device=device), torch.tensor([0, 0, 1], device=device)
    expected = {"sum": [6, 10, 2], "mean": [3, 10, 2], "max": [3, 8, 2], "min": [1, 2, 2], "mul": [6, 16, 2]}
    for reduce, values in expected.items():
        out = torch.full_like(src, 2)
        assert torch_scatter.scatter(src, index, out=out, reduce=reduce) is out
        assert out.tolist() == values


def test_integers_and_nothing(device):
    src, index = torch.tensor([1, 2, -3, 0], device=device), torch.tensor([0, 0, 1, 1], device=device)
    assert torch_scatter.scatter_mean(src, index).tolist() == [1, -2]
    assert torch_scatter.segment_csr(src, torch.tensor([0, 2, 4], device=device), reduce="min").tolist() == [
        1,
        -3,
    ]
    assert torch_scatter.segment_coo(src, index).tolist() == [3, -3]
    assert [t.shape for t in torch_scatter.scatter_min(src[:0], index[:0])] == [(0,), (0,)]


def test_a_long_mean_in_bfloat16(device):
    ones = torch.ones(5000, 2, dtype=torch.bfloat16, device=device)
    assert torch_scatter.scatter_mean(
        ones, torch.zeros(5000, dtype=torch.int64, device=device), 0
    ).tolist() == [[1, 1]]


def test_softmax_and_the_gathers(device):
    src, indptr = torch.randn(5, 3, device=device), torch.tensor([0, 2, 2, 5], device=device)
    index = torch.tensor([0, 0, 2, 2, 2], device=device)
    assert_close(
        torch_scatter.scatter_softmax(src, index, 0), torch.cat([src[:2].softmax(0), src[2:].softmax(0)])
    )
    assert torch.equal(torch_scatter.gather_csr(src[:3], indptr), src[index])
    assert torch.equal(torch_scatter.gather_coo(src, index), src[index])


def test_std(device):
    src, index = torch.randn(7, 3, device=device), torch.tensor([0, 0, 0, 2, 2, 2, 2], device=device)
    expected = torch.stack([src[:3].std(0), 0 * src[0], src[3:].std(0)])
    assert_close(torch_scatter.scatter_std(src, index, 0), expected)


@pytest.mark.parametrize("name", torch_scatter.__all__)
def test_every_function_scripts(name):
    function = getattr(torch_scatter, name)
    arguments = torch.randn(4), torch.tensor([0, 1, 1, 3, 4] if name.endswith("csr") else [0, 2, 2, 1])
    defaults = function.__defaults__  # which a saved function loses
    torch.testing.assert_close(reloaded_script(function)(*arguments, *defaults), function(*arguments))
