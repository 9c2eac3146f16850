"""The interface of spconv 2.3 (Yan, traveller59/spconv). Its layers are in ``spconv.pytorch``."""

from myop.compat._install import refuse_the_rest
from myop.compat.spconv import constants, core, pytorch, utils
from myop.compat.spconv.core import ConvAlgo

__version__ = "2.3.8"
__all__ = ["ConvAlgo", "constants", "core", "pytorch", "utils"]
__getattr__ = refuse_the_rest("spconv")
