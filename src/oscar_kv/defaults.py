"""Each default, once. Importing this loads no torch, so that the command line can print them."""

SINK = 64  # first tokens that stay exact
RECENT = 256  # last tokens that stay exact
GROUP_SIZE = 128  # channels that share a scale
KEY_CLIP, VALUE_CLIP = 0.96, 0.92  # the paper's quantiles; the original's files hold none
METHOD = "refined"
TOKENS = 8192  # that a calibration reads
BITS = 2.25  # `refined`'s budget: what `paper` takes at head size 128, or about 2.28 with the windows at 128K
LEAST_BITS, MOST_BITS = 1.5, 4  # of a budget on first use
CHUNK, GPU_CHUNK = 4096, 8192  # tokens of a prompt that transformers reads in one step
