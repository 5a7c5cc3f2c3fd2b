"""PEFT's prompt learning, which wraps a model from outside and puts virtual tokens before each prompt."""

import inspect
import sys
from typing import Any

from transformers import DynamicCache

from oscar_kv.models.state import state_of


def is_called_by_learner(model: Any) -> bool:
    """PEFT leaves no trace of such an adapter on the model or in its arguments, so the callers are searched."""
    frame = inspect.currentframe() if "peft" in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == "peft.peft_model" and frame.f_code.co_name in ("forward", "generate"):
            wrapper = frame.f_locals["self"]
            return wrapper.active_peft_config.is_prompt_learning and state_of(wrapper.base_model) is state_of(model)
        frame = frame.f_back
    return False


def is_prefix(cache: Any, model: Any) -> bool:
    """Whether this is the native cache in which prefix tuning passes its learned keys and values."""
    if type(cache) is not DynamicCache or not cache.get_seq_length() or vars(cache).get("_is_user_defined"):
        return False
    return is_called_by_learner(model)
