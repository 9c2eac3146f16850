"""The deterministic scatter, whose long runs are split among threads. Small integers make every sum exact."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import myop
from helpers import FLOATS, assert_equal, deterministic, dtype_name

pytestmark = pytest.mark.kernel

# Around the size of the spans that CUDA sums ahead.
LENGTHS = st.lists(st.sampled_from([0, 1, 2, 255, 256, 257, 511, 512, 513, 3000]), min_size=1, max_size=8)


def shuffled_runs(lengths, first=0):
    index = torch.arange(first, first + len(lengths)).repeat_interleave(torch.tensor(lengths))
    return index[torch.randperm(len(index))]


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@settings(max_examples=25)
@given(lengths=LENGTHS, channels=st.sampled_from([1, 3, 8]))
def test_gathered_rows(device, dtype, lengths, channels):
    index = torch.stack([shuffled_runs(lengths, first=-1) for _ in range(2)])[..., None]
    grad = torch.randint(-3, 4, (*index.shape, channels)).float()
    features = torch.zeros(2, len(lengths), channels, device=device, dtype=dtype, requires_grad=True)
    with deterministic():
        myop.group_points(features, index.to(device)).backward(grad.to(features))
    expected = [
        torch.zeros(len(lengths) + 1, channels).index_add(0, rows.flatten() + 1, terms[:, 0])[1:].to(dtype)
        for rows, terms in zip(index, grad, strict=True)
    ]
    assert_equal(features.grad.cpu(), expected)


def test_very_many_rows_onto_a_few(device):
    index = torch.randint(-1, 2, (1, 100_000, 1))
    grad = torch.randint(-3, 4, (1, 100_000, 1, 4)).float()
    features = torch.zeros(1, 2, 4, device=device, requires_grad=True)
    myop.group_points(features, index.to(device)).backward(grad.to(device))
    assert_equal(features.grad[0].cpu(), [grad[index == point].sum(0) for point in range(2)])


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
@settings(max_examples=25)
@given(lengths=LENGTHS, channels=st.sampled_from([1, 4]))
def test_pairs_and_their_table(device, dtype, lengths, channels):
    keys, entries = shuffled_runs(lengths), torch.stack([shuffled_runs(lengths) for _ in range(3)], 1)
    attn = torch.randint(-3, 4, (len(keys), 2)).float()
    v = torch.zeros(len(lengths), 2, channels, device=device, dtype=dtype, requires_grad=True)
    table = v.new_zeros(len(lengths), 3, 2, channels, requires_grad=True)
    offsets = torch.tensor([0, len(keys)], device=device)
    with deterministic():
        myop.attention_step2_with_rel_pos_value(
            attn.to(v), v, offsets, keys.to(device), table, entries.to(device)
        ).sum().backward()
    sums = [torch.zeros(len(lengths), 2).index_add(0, index, attn) for index in (keys, *entries.T)]
    expected = [total[..., None].expand_as(v).to(dtype) for total in sums]
    assert_equal([v.grad.cpu(), *table.grad.cpu().unbind(1)], expected)
