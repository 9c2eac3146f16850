"""myop.compat.sptr."""

import numpy as np
import pytest
import torch

import myop
from attention import inputs
from helpers import assert_close, derivatives, load_case, placed, state_in
from myop.compat import sptr

WINDOW = np.array([2.4, 2.4, 2.4])
TABLES = [f"relative_pos_{name}_table" for name in ("query", "key", "value")]


def sparse_tensor(count, channels, device):
    indices = torch.cat([torch.randint(2, (count, 1)), 2 * torch.randn(count, 3)], 1)
    return sptr.SparseTrTensor(torch.randn(count, channels, device=device), indices.to(device), None, None)


def contextual(**options):
    rel = {"rel_query": True, "rel_key": True, "rel_value": True}
    return sptr.VarLengthMultiheadSA(
        24, 3, "a", WINDOW, True, "contextual", quant_size=WINDOW / 24, **rel, **options
    )


@pytest.mark.parametrize("pe_type", ["none", "sine", "fourier"])
def test_conformance(device, data_folder, pe_type):
    case = load_case(data_folder, "sptr_layer", device)
    layer = sptr.VarLengthMultiheadSA(
        48, 3, "a", case["window_size"].tolist(), bool(case["shift_win"]), pe_type
    )
    layer.to(device).load_state_dict(state_in(case, f"{pe_type}.state."))
    feats = case["feats"].clone()
    assert_close(
        layer(sptr.SparseTrTensor(feats, case["indices"], None, None)).query_feats, case[f"{pe_type}.out"]
    )
    assert torch.equal(feats, case["feats"])


def test_contextual_tables_are_used_unless_switched_off(device):
    layer, legacy = contextual().to(device), contextual(use_tables=False).to(device)
    plain = sptr.VarLengthMultiheadSA(24, 3, "a", WINDOW, True).to(device)
    legacy.load_state_dict(layer.state_dict())
    assert plain.load_state_dict(layer.state_dict(), strict=False).unexpected_keys == TABLES
    tensor = sparse_tensor(200, 24, device)
    assert torch.equal(legacy(tensor).query_feats, plain(tensor).query_feats)
    layer(tensor).query_feats.square().sum().backward()
    assert all(
        getattr(layer, name).shape == (47, 3, 3, 8) and getattr(layer, name).grad.any() for name in TABLES
    )


def test_layers_with_one_key_share_their_windows():
    tensor = sparse_tensor(50, 24, "cpu")
    contextual()(tensor)
    stored = tensor.find_indice_params("a")
    contextual()(tensor)
    assert tensor.find_indice_params("a") is stored is not None
    with pytest.raises(ValueError, match="must share window_size and shift_win"):
        sptr.VarLengthMultiheadSA(24, 3, "a", 1.0)(tensor)


@pytest.mark.parametrize("pe_type", ["sine", "fourier"])
def test_a_flat_cloud_of_voxels_has_a_finite_encoding(pe_type):
    indices = torch.tensor([[0, 1, 2, 5], [0, 3, 4, 5], [1, 0, 0, 0]], dtype=torch.int32)
    layer = sptr.VarLengthMultiheadSA(20, 2, None, 4, pe_type=pe_type)
    assert layer(sptr.SparseTrTensor(torch.randn(3, 20), indices, [8, 8, 8], 2)).query_feats.isfinite().all()


def test_a_point_that_is_not_finite_leaves_the_others_encoding_alone():
    layer, tensor = (
        sptr.VarLengthMultiheadSA(24, 3, None, WINDOW, pe_type="sine"),
        sparse_tensor(50, 24, "cpu"),
    )
    rest = sptr.SparseTrTensor(tensor.query_feats[1:], tensor.query_indices[1:], None, None)
    tensor.query_indices[0, 1] = torch.inf
    assert_close(layer(tensor).query_feats[1:], layer(rest).query_feats)


def split_by_distance(xyz, queries, keys, entries):
    """The exponential split, as a caller would pass it."""
    differences = xyz[queries, 2] - xyz[keys, 2]
    edges = inputs.RADIAL_STEP * (2.0 ** (torch.arange(48, device=xyz.device) // 2)).cumsum(0)
    counts = (differences.abs()[:, None] >= edges).sum(1)
    entries[:, 2] = 24 + counts.where(differences >= 0, -counts - 1)
    return entries


@pytest.mark.parametrize("mode", ["none", "contextual", "split"])
def test_sparse_self_attention_is_the_fused_operator(device, mode):
    xyz, batch = torch.randint(-32, 32, (300, 3), device=device) / 8, torch.randint(2, (300,), device=device)
    tensors = placed(inputs.windows(torch.tensor([300]), 2, 16, 48 if mode == "split" else 47), device)
    tensors = [tensors[name] for name in ("q", "k", "v", "table_q", "table_k", "table_v")]
    lists = sptr.get_indices_params(xyz, batch, WINDOW, True)

    def theirs(q, k, v, *tables):
        with torch.autocast(device.type, torch.bfloat16):
            pe_type = "none" if mode == "none" else "contextual"
            split = split_by_distance if mode == "split" else None
            return sptr.sparse_self_attention(
                q / 4, k, v, xyz, *lists, WINDOW, True, pe_type, *[True] * 3, WINDOW / 24, 24, *tables, split
            )

    def ours(q, k, v, *tables):
        order, offsets = myop.window_partition(xyz, batch, WINDOW.tolist(), True)
        bins = myop.window_bins(xyz, WINDOW.tolist(), (WINDOW / 24).tolist(), True)
        tables = [None] * 3 if mode == "none" else tables
        return myop.window_attention(
            q, k, v, offsets, order, bins, *tables, xyz[:, 2] if mode == "split" else None, inputs.RADIAL_STEP
        )

    for found, expected in zip(derivatives(theirs, tensors, 1), derivatives(ours, tensors, 1), strict=True):
        assert found.dtype == torch.float32
        assert_close(found, expected)


def test_the_steps_in_sptrs_argument_orders(device):
    counts = torch.tensor([3, 1, 5], device=device)
    rows, columns, i, j = sptr.precompute_all(9, 3, 5, counts)
    assert {t.dtype for t in (rows, columns, i, j)} == {torch.int32}
    q, k, v = torch.randn(3, 9, 2, 8, device=device)
    table_q, table_k, table_v = torch.randn(3, 7, 3, 2, 8, device=device)
    entries = torch.randint(7, (35, 3), device=device).int()
    weights = sptr.scatter_softmax_csr(sptr.attention_step1(q, k, i, rows, j, columns, 5), rows, dim=0)
    found = [
        sptr.attention_step2(weights, v, i, rows, j, columns, 5),
        sptr.dot_prod_with_idx(q, i, rows, 5, k, columns, j, table_q, table_k, entries),
        sptr.dot_prod_with_idx_all(q, i, rows, k, j, columns, table_q, table_k, entries, 5),
        sptr.attention_step2_with_rel_pos_value(weights, v, i, rows, 5, j, columns, table_v, entries),
    ]
    expected = [
        myop.window_attention(q, k, v, inputs.offsets_of([3, 1, 5]).to(device), scale=1),
        myop.dot_prod_with_idx(q, k, i, j, table_q, table_k, entries),
        myop.dot_prod_with_idx_all(q, k, i, j, table_q, table_k, entries),
        myop.attention_step2_with_rel_pos_value(weights, v, rows, j, table_v, entries),
    ]
    torch.testing.assert_close(found, expected)


def test_sizes():
    assert sptr.to_3d_numpy(0.5).tolist() == [0.5] * 3
    assert sptr.to_3d_numpy([1, 2, 3]).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="a number or three numbers"):
        sptr.to_3d_numpy("large")
