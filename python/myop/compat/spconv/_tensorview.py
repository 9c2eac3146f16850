"""As much of ``cumm.tensorview`` as spconv's voxeliser for the CPU needs."""

from typing import Any

from numpy.typing import NDArray

from myop.compat._install import refuse_the_rest

__getattr__ = refuse_the_rest("cumm.tensorview")


class Tensor:
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.shape = list(array.shape)

    def numpy(self) -> NDArray[Any]:
        return self._array.copy()

    def numpy_view(self) -> NDArray[Any]:
        return self._array


def from_numpy(array: NDArray[Any]) -> Tensor:
    return Tensor(array)
