"""A drop-in for tiny-cuda-nn's PyTorch bindings (Müller 2021), which loads their checkpoints."""

from myop.compat._install import refuse_the_rest
from myop.compat.tinycudann.modules import (
    Encoding,
    Network,
    NetworkWithInputEncoding,
    free_temporary_memory,
    supports_jit_fusion,
)

__all__ = ["Encoding", "Network", "NetworkWithInputEncoding", "free_temporary_memory", "supports_jit_fusion"]
__getattr__ = refuse_the_rest("tinycudann")
