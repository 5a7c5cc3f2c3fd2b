"""Each default, once. Importing this loads no torch, so that the command line can print them."""

SINK = 64  # first tokens that stay exact
RECENT = 256  # last tokens that stay exact
GROUP_SIZE = 128  # channels that share a scale
