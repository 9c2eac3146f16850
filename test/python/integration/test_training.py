"""Whole models in training: across processes, with checkpointing, and in a CUDA graph."""

import copy
import datetime

import pytest
import torch
from torch import distributed
from torch.utils.checkpoint import checkpoint

import models
import myop
from helpers import NEEDS_CUDA, assert_close
from models import for_models, inputs_on, loss_of

SPLITS = ["halves", "nothing for the second"]


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name])


def _case(kind):
    torch.manual_seed(0)
    return kind(), kind.inputs(models.SIZE)


def _train_in_a_pair(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=2)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    found = {}
    for kind in models.MODELS:
        model, inputs = _case(kind)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        # The last step would raise if one before had left a parameter without a gradient.
        for split in [*SPLITS, SPLITS[0]]:
            own = [t.tensor_split([len(t) // 2 if split == "halves" else len(t)])[rank] for t in inputs]
            found[kind.__name__, split] = gradients_of(model, 2 * loss_of(parallel(*own)))
    torch.save(found, folder / f"{rank}.pth")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def gradients_by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    torch.multiprocessing.spawn(_train_in_a_pair, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pth") for rank in range(2)]


@for_models()
@pytest.mark.parametrize("split", SPLITS)
def test_two_processes_equal_one_on_the_joined_batch(gradients_by_rank, kind, split):
    model, inputs = _case(kind)
    expected = gradients_of(model, loss_of(model(*inputs)))
    assert all(grad.any() for grad in expected.values())
    for found in gradients_by_rank:
        assert_same(found[kind.__name__, split], expected)


def test_rays_without_samples_give_every_parameter_a_gradient(device):
    """DistributedDataParallel waits for one from every process."""
    model = models.RadianceField().to(device)
    outside = torch.full((5, 3), 9.0, device=device)
    assert not any(grad.any() for grad in gradients_of(model, loss_of(model(outside, outside))).values())


@for_models()
@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
def test_activation_checkpointing(kind, reentrant, device):
    model, inputs = kind().to(device), inputs_on(device, kind)
    expected = gradients_of(model, loss_of(model(*inputs)))
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    # The reentrant kind runs backward only if some argument needs a gradient.
    needy = torch.ones(1, device=device, requires_grad=True)
    outputs = checkpoint(lambda _, *inputs: model(*inputs), needy, *inputs, use_reentrant=reentrant)
    assert_same(gradients_of(model, loss_of(outputs)), expected)
    assert len(calls) == 2


def test_the_models_hold_every_layer():
    held = {type(layer).__name__ for kind in models.MODELS for layer in kind().modules()}
    assert set(myop.nn.__all__) - held == {"SparseModule", "SparseTensor", "Windows", "fuse_for_inference"}


@NEEDS_CUDA
@for_models(lambda kind: kind not in models.SYNCHRONISING)
def test_a_training_step_replays_from_a_cuda_graph(kind):
    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def step(inputs):
            optimizer.zero_grad()
            loss = loss_of(model(*inputs))
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    captured = kind().cuda()
    eager = copy.deepcopy(captured)
    captured_step, eager_step = stepper(captured), stepper(eager)
    inputs = inputs_on("cuda", kind, 90)
    eager_step(inputs)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured_step(inputs)
    with torch.cuda.graph(graph, stream=stream):
        loss = captured_step(inputs)
    for _ in range(3):
        torch._foreach_copy_(inputs, inputs_on("cuda", kind, 90))
        graph.replay()
        torch.testing.assert_close(loss, eager_step(inputs), rtol=1e-4, atol=1e-3)
        torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)
        # Atomics round differently each time, and four steps make that a thousand times as large.
        eager.load_state_dict(captured.state_dict())
