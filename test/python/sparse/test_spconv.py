"""The drop-in for spconv."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import myop
from helpers import assert_close, state_in
from myop.compat import spconv as package
from myop.compat.spconv import _tensorview
from myop.compat.spconv import pytorch as spconv
from sparse.inputs import distinct_sites, line

LAYERS = """subm_k3 subm_k133_d2 subm_k1 subm2d_k3 conv_k1_s2 conv_k3_s2_p1 conv_k2_s2 conv_k311_s211
inverse_k3_s2_p1 inverse_k2_s2 transpose_k3_s2_p1 transpose_k2_s2 maxpool_k3_s2_p1 maxpool_k2_s2
avgpool_k3_s2_p1""".split()  # noqa: SIM905
SHAPE = [9, 10, 11]


@pytest.fixture(scope="module")
def recorded(data_folder):
    with np.load(data_folder / "conformance" / "sparse_conv.npz") as file:
        return {
            key: json.loads(file[key].item()) if key.endswith("config") else torch.from_numpy(file[key])
            for key in file
        }


def case_on(device, recorded, name):
    return {
        key: value.to(device) if torch.is_tensor(value) else value
        for key, value in state_in(recorded, f"{name}.").items()
    }


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_what_spconv_gave(recorded, device, name):
    case = case_on(device, recorded, name)
    config = case["config"]
    window = {key: config[key] for key in ("kernel_size", "stride", "padding", "dilation")}
    features = case["features"].clone().requires_grad_()
    x = spconv.SparseConvTensor(features, case["indices"], case["shape"], 2)
    if "pool" in name:
        layer = getattr(spconv, config["layer"])(**window)
    elif "inverse" in name:
        fine = spconv.SparseConvTensor(features.new_ones(220, 1), case["fine_indices"], case["fine_shape"], 2)
        x = spconv.SparseConv3d(1, 1, **window, indice_key="down").to(device)(fine).replace_feature(features)
        assert torch.equal(x.indices, case["indices"])
        layer = spconv.SparseInverseConv3d(5, 7, config["kernel_size"], "down", config["bias"])
    else:
        layer = getattr(spconv, config["layer"])(5, 7, **window, bias=config["bias"])
    layer.to(device).load_state_dict({key: case[key] for key in ("weight", "bias") if key in case})

    out = layer(x)
    out.features.backward(case["grad_out"])
    assert torch.equal(out.indices, case["out_indices"])
    assert out.spatial_shape == case["out_shape"].tolist()
    assert_close(out.features, case["out"])
    assert_close(features.grad, case.get("grad_features_exact", case["grad_features"]))
    for key, parameter in layer.named_parameters():
        assert_close(parameter.grad, case[f"grad_{key}"])


@pytest.mark.parametrize("name", ["voxelise", "voxelise_capped"])
def test_the_voxelisers_give_what_spconv_gave(recorded, device, name):
    case = case_on(device, recorded, name)
    settings = (
        case["voxel_size"].tolist(),
        case["range"].tolist(),
        4,
        int(case["max_voxels"]),
        int(case["max_points"]),
    )
    expected = [case[key] for key in ("voxels", "indices", "counts", "point_voxel")]
    found = spconv.utils.PointToVoxel(*settings, device).generate_voxel_with_id(case["points"])
    torch.testing.assert_close(list(found), expected, rtol=0, atol=0)
    arrays = package.utils.Point2VoxelCPU3d(*settings).point_to_voxel(
        _tensorview.from_numpy(case["points"].cpu().numpy())
    )
    torch.testing.assert_close(
        [array.numpy() for array in arrays], [t.cpu().numpy() for t in expected[:3]], rtol=0, atol=0
    )


def test_voxels_padded_with_their_mean_and_read_back():
    points = torch.tensor([[0.25, 0, 0], [9, 0, 0], [0.75, 0, 0], [1.5, 0, 0]])
    voxelizer = spconv.utils.PointToVoxel([1] * 3, [0, 0, 0, 2, 1, 1], 3, 10, 3)
    voxels, _, _, ids = voxelizer.generate_voxel_with_id(points, empty_mean=True)
    assert voxels[..., 0].tolist() == [[0.25, 0.75, 0.5], [1.5, 1.5, 1.5]]
    assert spconv.utils.gather_features_by_pc_voxel_id(torch.tensor([4, 5]), ids, -7).tolist() == [
        4,
        -7,
        4,
        5,
    ]


def sparse_input(device="cpu", count=200):
    return spconv.SparseConvTensor(
        torch.randn(count, 3, device=device), distinct_sites(count, SHAPE).to(device), np.array(SHAPE), 2
    )


def test_a_kernel_of_one_reads_its_weight_as_in_by_out(device):
    layer = spconv.SubMConv1d(2, 2, 1, bias=False).to(device)
    layer.weight.data = torch.tensor([[1.0, 2], [3, 4]], device=device)[:, None]
    x = spconv.SparseConvTensor(torch.tensor([[1.0, 10]], device=device), line([0], device), [1], 1)
    assert layer(x).features.tolist() == [[31, 42]]


def test_a_maximum_is_at_least_zero(device):
    x = spconv.SparseConvTensor(
        torch.tensor([[-3.0], [-1], [-2]], device=device), line([0, 1, 2], device), [4], 1
    )
    assert spconv.SparseMaxPool1d(2)(x).features.tolist() == [[0], [0]]


def test_a_submanifold_layer_ignores_stride_and_padding():
    plain, odd, x = spconv.SubMConv3d(3, 4, 3), spconv.SubMConv3d(3, 4, 3, 2, 5), sparse_input()
    odd.load_state_dict(plain.state_dict())
    assert torch.equal(odd(x).dense(), plain(x).dense())


def test_transposed_sizes_leave_out_the_dilation(device):
    layer, x = spconv.SparseConvTranspose3d(3, 4, 3, 2, 1, 2, bias=False).to(device), sparse_input(device)
    whole = nn.functional.conv_transpose3d(x.dense(), layer.weight.movedim(-1, 0), None, 2, 1, dilation=2)
    assert_close(layer(x).dense(), whole[..., :-2, :-2, :-2])


def test_a_wrong_key_is_named(device):
    x = spconv.SubMConv3d(3, 3, 3, indice_key="same").to(device)(sparse_input(device))
    down = spconv.SparseConv3d(3, 3, 2, 2, indice_key="down").to(device)(x)
    mistakes = [
        (spconv.SparseInverseConv3d(3, 3, 2, "missing"), down, "indice_key 'missing'"),
        (spconv.SparseInverseConv3d(3, 3, 3, "down"), down, "'down' has a map whose kernel_size is"),
        (spconv.SparseInverseConv3d(3, 3, 2, "down"), down.select_by_index(slice(5)), "indice_key 'down'"),
        (spconv.SubMConv3d(3, 3, 3, dilation=2, indice_key="same"), x, "'same' has a map whose dilation is"),
        (spconv.SubMConv3d(3, 3, 3, indice_key="same"), down, "'same' has a map whose spatial_shape is"),
        (spconv.SparseConv3d(3, 3, 3, indice_key="same"), x, "'same' is taken"),
    ]
    for layer, input, message in mistakes:
        with pytest.raises(ValueError, match=message):
            layer.to(device)(input)


@pytest.mark.parametrize("layer", [spconv.SubMConv3d, spconv.SparseConv3d])
def test_indice_pairs_give_the_layer(device, layer):
    layer, x = layer(3, 4, 3, 2, bias=False, indice_key="key").to(device), sparse_input(device)
    out = layer(x)
    data, expected = out.indice_dict["key"], torch.zeros_like(out.features)
    assert data.indice_pairs.shape == (2, 27, 200)
    for tap, count in enumerate(data.indice_pair_num.tolist()):
        inputs, outputs = data.indice_pairs[:, tap, :count]
        assert (data.indice_pairs[:, tap, count:] == -1).all()
        expected.index_add_(0, outputs, x.features[inputs] @ layer.weight.flatten(1, 3)[:, tap].T)
    assert_close(out.features, expected)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_checkpoint_of_spconv_1_loads_when_told(monkeypatch, kernel):
    old, layer, x = (
        torch.randn(kernel, kernel, kernel, 3, 4),
        spconv.SubMConv3d(3, 4, kernel, bias=False),
        sparse_input(),
    )
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict({"weight": old})
    monkeypatch.setattr(package.constants, "SAVED_WEIGHT_LAYOUT", "RSCK")
    layer.load_state_dict({"weight": old})
    dense = nn.functional.conv3d(x.dense(), old.permute(4, 3, 0, 1, 2), padding=kernel // 2)
    assert_close(layer(x).features, dense.movedim(1, -1)[tuple(x.indices.long().T)])


def network():
    norms = [nn.BatchNorm1d(channels) for channels in (8, 6)]
    for norm in norms:
        nn.init.uniform_(norm.running_var, 0.5, 2), nn.init.normal_(norm.running_mean)
    return spconv.SparseSequential(
        spconv.SubMConv3d(3, 8, 1),
        norms[0],
        spconv.SparseReLU(),
        spconv.Identity(),
        down=spconv.SparseConv3d(8, 6, 3, 2, record_voxel_count=True),
        norm=norms[1],
        dense=spconv.ToDense(),
        last=nn.Tanh(),
    )


def test_fusing(device):
    model, x = network().to(device).eval(), sparse_input(device)
    fused = myop.nn.fuse_for_inference(model)
    assert not any(isinstance(module, (nn.BatchNorm1d, nn.ReLU)) for module in fused.modules())
    assert_close(fused(x), model(x))


def test_an_empty_tensor_gives_every_parameter_a_gradient(device):
    model = network().to(device)
    model(sparse_input(device, count=0)).sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_the_count_of_voxels_is_kept_but_not_required():
    model, x = network(), sparse_input()
    model(x)
    count = len(spconv.SparseConv3d(3, 3, 3, 2)(x).indices)
    assert model.state_dict()["down.max_num_voxels_during_training"].tolist() == [count]
    model.load_state_dict({key: value for key, value in model.state_dict().items() if "max_num" not in key})


def test_global_pooling_and_from_dense(device):
    x = sparse_input(device)
    clouds = [x.features[x.indices[:, 0] == cloud] for cloud in range(2)]
    assert_close(spconv.SparseGlobalMaxPool()(x), torch.stack([cloud.amax(0) for cloud in clouds]))
    assert_close(spconv.SparseGlobalAvgPool()(x), torch.stack([cloud.mean(0) for cloud in clouds]))
    assert torch.equal(
        (spconv.SparseConvTensor.from_dense(x.dense(False)) + 0 * x.features[0]).dense(), x.dense()
    )
