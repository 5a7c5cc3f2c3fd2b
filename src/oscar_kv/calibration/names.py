"""The methods' names and defaults. Importing this loads no torch."""

DEFAULT_METHOD = "refined"
METHODS = ("refined", "paper")  # these are fitted to a model
BASELINES = ("naive", "quarot", "saw-int4", "turboquant")  # these need only its config
DEFAULT_TOKENS = 8192
PAPER_CLIPS = {"key": 0.96, "value": 0.92}
RECIPE_VERSION = 1  # raise it when the same inputs give another profile, so that cached ones are made again
SIDES = ("key", "value")
