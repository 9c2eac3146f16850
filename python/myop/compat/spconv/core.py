import enum


class ConvAlgo(enum.Enum):
    """Layers take these, and all give the same kernels."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
