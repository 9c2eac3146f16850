"""spconv's settings. Programs may set others here, which have no effect."""

import os

# The layout of the weights in the checkpoints to be loaded: "RSCK" from spconv 1.x is [*kernel, in, out],
# "RSKC" is [*kernel, out, in], and "KRSC" or "" is today's.
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
