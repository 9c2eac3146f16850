"""The package of erikwijmans/Pointnet2_PyTorch."""

from myop.compat import pointnet2_modules, pointnet2_utils
from myop.compat._install import refuse_the_rest

__version__ = "3.0.0"
__all__ = ["pointnet2_modules", "pointnet2_utils"]
__getattr__ = refuse_the_rest("pointnet2_ops")
