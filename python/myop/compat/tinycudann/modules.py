"""The modules. Each has one float32 vector, ``params``: its matrices, and then its grids' tables."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from myop import _library
from myop._hash_layout import warn_of_unhashed_levels
from myop.compat.tinycudann._config import Config
from myop.compat.tinycudann._encodings import Encoder, Identity, make_encoder
from myop.compat.tinycudann._network import Perceptron


def supports_jit_fusion() -> bool:
    return False


def free_temporary_memory() -> None:
    """There is none but torch's cache."""
    torch.cuda.empty_cache()


class _LossScaled(torch.autograd.Function):
    """Gradients cross a float16 module multiplied by its loss scale, so that small ones do not underflow."""

    @staticmethod
    def forward(context: Any, module: "Module", x: Tensor, params: Tensor) -> Tensor:  # noqa: ANN401
        _, to_x, to_params = context.needs_input_grad
        lowered = params.detach().to(module.dtype)
        parts = [part.detach().requires_grad_(to_params) for part in module._split(lowered)]
        leaf = x.detach().requires_grad_(to_x)
        with torch.enable_grad():
            out = module._evaluate(leaf, parts, module.dtype)
        # Only the copy's values are used, so an optimizer may step before the backward pass.
        context.module, context.params = module, params
        # So the inner graph lives exactly as long as the outer one.
        context.save_for_backward(x, lowered, out, leaf, *parts)
        return out.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:  # noqa: ANN401
        module, params = context.module, context.params
        x, lowered, out, *leaves = context.saved_tensors
        _, to_x, to_params = context.needs_input_grad
        if not out.requires_grad:  # an encoding whose params are empty
            return None, None, torch.zeros_like(params)
        if torch.is_grad_enabled():
            # Terms of second order would meet the scale unevenly. float32 needs none.
            x = x.view_as(x)  # or the gradient to params would include what reaches them through x
            values = lowered.float() + (params - params.detach())
            out = module._evaluate(x, module._split(values), torch.float32)
            wanted = [tensor for tensor, needed in ((x, to_x), (values, to_params)) if needed]
            found = torch.autograd.grad(out, wanted, grad.float(), create_graph=True, materialize_grads=True)
            return None, found[0] if to_x else None, found[-1] if to_params else None

        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = torch.autograd.grad(out, wanted, grad * module.loss_scale, retain_graph=True)
        grad_params = torch.empty_like(params) if to_params else None
        if grad_params is not None:
            # With a dimension, this widens the other factor before the product is rounded.
            inverse = params.new_full([1], 1 / module.loss_scale)
            for part, scaled in zip(module._split(grad_params), found[to_x:], strict=True):
                torch.mul(scaled, inverse, out=part)
        return None, found[0] / module.loss_scale if to_x else None, grad_params


class Module(nn.Module):
    _version = 2  # tells this module's states from the original's
    jit_fusion = False

    def __init__(
        self, n_input_dims: int, encoder: Encoder, network: Perceptron | None, seed: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.n_input_dims = n_input_dims
        self.n_output_dims = encoder.width if network is None else network.outputs
        self.seed, self.dtype = seed, dtype
        self.loss_scale = 128.0 if dtype == torch.float16 and (network or encoder.grids()) else 1.0
        self._encoder, self._network = encoder, network
        matrices = [] if network is None else network.shapes
        self._shapes = [*matrices, *(grid.shape for grid in encoder.grids())]

        params = torch.empty(sum(map(math.prod, self._shapes)), dtype=torch.float32, device="cpu")
        generator = torch.Generator().manual_seed(seed)
        for number, part in enumerate(self._split(params)):
            bound = math.sqrt(6 / sum(part.shape)) if number < len(matrices) else 1e-4
            part.uniform_(-bound, bound, generator=generator)
        # The original's are on the GPU from the start, and many callers never move them.
        has_gpu = torch.cuda.is_available() and _library.build_info().cuda_architectures
        self.params = nn.Parameter(params.cuda() if has_gpu else params)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2 or x.shape[1] != self.n_input_dims:
            raise ValueError(f"the input must be [N, {self.n_input_dims}], got {list(x.shape)}")
        is_ready = x.dtype == self.dtype and isinstance(self._encoder, Identity)
        x = x.to(self.params.device, None if is_ready else torch.float32)
        # Even empty params join the graph, as DistributedDataParallel expects.
        if (self.loss_scale == 1 and self._shapes) or not torch.is_grad_enabled():
            return self._evaluate(x, self._split(self.params.to(self.dtype)), self.dtype)
        return _LossScaled.apply(self, x, self.params)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"n_input_dims={self.n_input_dims}, n_output_dims={self.n_output_dims}, dtype={self.dtype}"

    def _split(self, params: Tensor) -> list[Tensor]:
        if len(self._shapes) < 2:  # whose gradient then needs no copy
            return [params.view(shape) for shape in self._shapes]
        parts = params.split([math.prod(shape) for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _evaluate(self, x: Tensor, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if self._network is None:
            encoded = self._encoder.encode(x, iter(parts), dtype, 0)
            return x.clone() if encoded is x else encoded
        layers = len(self._network.shapes)
        encoded = self._encoder.encode(x, iter(parts[layers:]), dtype, self._network.padding)
        with torch.autocast(x.device.type, enabled=False):
            return self._network.evaluate(encoded, parts[:layers])

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *args: object
    ) -> None:
        if f"{prefix}params" in state_dict and metadata.get("version") != self._version:
            for grid in self._encoder.grids():
                warn_of_unhashed_levels(grid.layout, grid.dims, f"{prefix}params")
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


class Encoding(Module):
    def __init__(
        self, n_input_dims: int, encoding_config: Config, seed: int = 1337, dtype: torch.dtype | None = None
    ) -> None:
        if dtype not in (None, torch.float16, torch.float32):
            raise ValueError(f"an Encoding's dtype must be float16 or float32, got {dtype}")
        encoder = make_encoder(n_input_dims, encoding_config)
        super().__init__(n_input_dims, encoder, None, seed, dtype or torch.float16)
        self.encoding_config = encoding_config


class NetworkWithInputEncoding(Module):
    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Config,
        network_config: Config,
        seed: int = 1337,
    ) -> None:
        encoder = make_encoder(n_input_dims, encoding_config)
        network = Perceptron(encoder.width, n_output_dims, network_config)
        super().__init__(n_input_dims, encoder, network, seed, torch.float16)
        self.encoding_config, self.network_config = encoding_config, network_config


class Network(Module):
    def __init__(
        self, n_input_dims: int, n_output_dims: int, network_config: Config, seed: int = 1337
    ) -> None:
        network = Perceptron(n_input_dims, n_output_dims, network_config)
        super().__init__(n_input_dims, Identity(n_input_dims, {}), network, seed, torch.float16)
        self.network_config = network_config
