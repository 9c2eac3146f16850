"""The sparse layers of myop.nn."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import myop
from helpers import NEEDS_CUDA, assert_close, reloaded_script
from myop.nn import SparseConv, SparseInverseConv, SparseSequential, SparseTensor, SubmanifoldConv
from sparse.inputs import distinct_sites, line

SHAPE = [9, 10, 11]


def sparse_input(device, count=200, channels=3):
    return SparseTensor(
        torch.randn(count, channels, device=device), distinct_sites(count, SHAPE).to(device), SHAPE, 2
    )


def _norm(channels):
    norm = nn.BatchNorm1d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


def backbone(capacity=None):
    return SparseSequential(
        SparseSequential(SubmanifoldConv(3, 8, 3, bias=False), _norm(8), nn.ReLU()),
        SparseSequential(SparseConv(8, 16, 3, 2, 1, capacity=capacity)),
        _norm(16),
        nn.Sequential(nn.ReLU()),
        SubmanifoldConv(16, 16, 3, groups=2),
        nn.ReLU(),
        _norm(16),
        SparseInverseConv(16, 8, 3),
        _norm(8),
        SubmanifoldConv(8, 4, 3),
    )


class Count(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.maps = []

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.maps += [overload.__name__] * ("_map" in overload.__name__)
        return overload(*args, **(kwargs or {}))


def test_each_map_is_made_once():
    with Count() as count:
        backbone()(sparse_input("cpu"))
    assert count.maps == ["submanifold_map.default", "strided_map.default", "submanifold_map.default"]


def test_rewritten_indices_get_a_new_map(device):
    layer, x, other = SubmanifoldConv(3, 4, 3).to(device), sparse_input(device), sparse_input(device)
    layer(x)
    x.indices.copy_(other.indices)
    assert torch.equal(layer(x).features, layer(other.with_features(x.features)).features)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_layer_equals_torchs_where_it_has_sites(device, transposed):
    options = {
        "kernel_size": (3, 2, 3),
        "stride": (2, 2, 1),
        "padding": (1, 0, 2),
        "dilation": (1, 1, 2),
        "bias": False,
    }
    options |= {"output_padding": (1, 0, 0)} if transposed else {}
    ours = (myop.nn.SparseConvTranspose if transposed else SparseConv)(3, 4, **options, device=device)
    theirs = (nn.ConvTranspose3d if transposed else nn.Conv3d)(3, 4, **options, device=device)
    theirs.weight.data = ours.weight.movedim(-1, 0 if transposed else 1)
    x = sparse_input(device)
    assert_close(ours(x).dense(), theirs(x.dense()))
    assert torch.equal(x.dense(channels_first=False), x.dense().movedim(1, -1))


def test_dense_refuses_a_site_off_the_grid():
    with pytest.raises(RuntimeError, match="out of bounds"):
        SparseTensor(torch.ones(1, 1), torch.tensor([[0, 0, 4]]), [4, 4], 1).dense()


def test_dense_takes_the_lowest_row_of_a_site(device):
    features = torch.tensor([[1.0], [2], [4]], device=device, requires_grad=True)
    dense = SparseTensor(features, line([1, 0, 1], device), [3], 1).dense()
    assert dense.tolist() == [[[2, 1, 0]]]
    assert torch.autograd.grad(dense.sum(), features)[0].tolist() == [[1], [1], [0]]


def test_the_sites_cannot_be_swapped_under_their_maps():
    x = SubmanifoldConv(3, 3, 3)(sparse_input("cpu"))
    with pytest.raises(AttributeError, match=r"indices|can't set"):
        x.indices = x.indices.flip(0)


def test_an_inverse_layer_leaves_the_padding_behind():
    model = SparseSequential(SparseConv(3, 3, 2, 2, capacity=400), SparseInverseConv(3, 3, 2), _norm(3))
    assert not model(sparse_input("cpu")).has_padding


@pytest.mark.parametrize(
    "change",
    [lambda conv: prune.l1_unstructured(conv, "weight", 0.5), parametrizations.weight_norm],
    ids=["pruned", "normed"],
)
def test_fusing_leaves_a_weight_that_is_computed(change):
    model, x = SparseSequential(SubmanifoldConv(3, 4, 3), _norm(4)).eval(), sparse_input("cpu")
    with torch.no_grad():
        change(model[0])
        assert_close(myop.nn.fuse_for_inference(model)(x).features, model(x).features)


def test_fusing_changes_no_result_and_leaves_the_original(device):
    model, x = backbone().to(device), sparse_input(device)
    before = copy.deepcopy(model.state_dict())
    fused = myop.nn.fuse_for_inference(model)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    # The BatchNorm after a ReLU cannot be folded.
    assert [type(m) for m in fused.modules() if isinstance(m, (nn.BatchNorm1d, nn.ReLU))] == [nn.BatchNorm1d]
    assert_close(fused(x).features, model.eval()(x).features)


def test_fusing_a_layer_that_is_called_twice():
    conv, x = SubmanifoldConv(3, 3, 3), sparse_input("cpu")
    inner = SparseSequential(conv)
    model = SparseSequential(inner, _norm(3), nn.ReLU(), inner, conv).eval()
    assert_close(myop.nn.fuse_for_inference(model)(x).features, model(x).features)


def test_padding_changes_no_result_or_gradient(device):
    exact, padded, x = (
        backbone().to(device).eval(),
        backbone(capacity=400).to(device).eval(),
        sparse_input(device),
    )
    padded.load_state_dict(exact.state_dict())
    found = []
    for model, input in [(exact, x), (padded, x.padded(256))]:
        out = model(input).dense()
        found.append([out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))])
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected)


def test_mistakes_are_named():
    x = sparse_input("cpu")
    mistakes = {
        "would count the padding rows": lambda: backbone(capacity=400)(x),
        "200 sites do not fit the capacity of 100": lambda: x.padded(100),
        "has passed a strided layer": lambda: SparseInverseConv(3, 3, 3)(x),
        r"the strided layer's, \[3, 1, 1\]": lambda: SparseInverseConv(3, 3, (1, 1, 3))(
            SparseConv(3, 3, (3, 1, 1))(x)
        ),
        "kernel_size must be odd": lambda: SubmanifoldConv(3, 3, 2),
        "one for each of 2 axes": lambda: SubmanifoldConv(3, 3, (3, 3, 3), dims=2),
        "groups must divide": lambda: SubmanifoldConv(3, 4, 3, groups=2),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


class Whole(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.shape = layers, SHAPE

    def forward(self, features, indices):
        return self.layers(SparseTensor(features, indices, self.shape, 2)).dense()


@pytest.mark.parametrize("capacity", [None, 400])
@pytest.mark.parametrize("how", ["script", "export", "compile"])
def test_a_captured_network_runs_on_other_sites(device, how, capacity):
    model, x = myop.nn.fuse_for_inference(Whole(backbone(capacity))).to(device), sparse_input(device)
    if how == "export":
        free = {0: torch.export.Dim.DYNAMIC}
        captured = torch.export.export(model, (x.features, x.indices), dynamic_shapes=(free, free)).module()
    elif how == "compile":
        torch.compiler.reset()
        captured = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        captured = reloaded_script(model)
    for count in (200, 17, 900, 0):
        x = sparse_input(device, count)
        assert_close(captured(x.features, x.indices), model(x.features, x.indices))


def test_a_compiled_training_step(device):
    torch.compiler.reset()
    model = Whole(backbone()).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (sparse_input(device), sparse_input(device, 90)):
        inputs = x.features, x.indices
        ours, expected = (
            torch.autograd.grad(run(*inputs).sin().sum(), list(model.parameters()))
            for run in (compiled, model)
        )
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


@NEEDS_CUDA
def test_a_backbone_is_one_cuda_graph():
    model = myop.nn.fuse_for_inference(backbone(capacity=400)).cuda().half()

    def new_input(count):
        x = sparse_input("cuda", count)
        return x.with_features(x.features.half()).padded(1000)

    static, graph = new_input(200), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(static)
        with torch.cuda.graph(graph):
            out = model(static)
        for count in (900, 0, 17):
            x = new_input(count)
            static.features.copy_(x.features), static.indices.copy_(x.indices)
            graph.replay()
            assert torch.equal(out.features, model(x).features)
