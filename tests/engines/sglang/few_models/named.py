"""The models of the modules in TEST_MODELS."""

import importlib
import os

EntryClass = []
for name in os.environ.get("TEST_MODELS", "").split():
    found = importlib.import_module(f"sglang.srt.models.{name}").EntryClass
    EntryClass += found if isinstance(found, list) else [found]
