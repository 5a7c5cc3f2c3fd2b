"""Activations and codecs of a real model. For a GPU host without a network, capture them elsewhere first:

python -m tests.attention.activations FOLDER      # then set OSCAR_KV_TEST_ACTIVATIONS=FOLDER there
"""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

import oscar_kv
from oscar_kv import models
from oscar_kv.attention import Store

LAYERS, TOKENS = (0, 11, 29), 1100


def capture(folder):
    model, tokenizer = models.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    for method in ("paper", "refined"):
        profile = oscar_kv.calibrate(model, tokenizer, method=method, tokens=4096)
        kept = {layer: profile.layers[layer] for layer in LAYERS}
        dataclasses.replace(profile, layers=kept, statistics={}).save(Path(folder, f"{method}.safetensors"))
    text = (Path(__file__).parents[2] / "examples" / "long.txt").read_text()
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
    with torch.no_grad(), mock.patch.object(Store, "prefill", autospec=True, side_effect=Store.prefill) as prefill:
        model(ids, **models.cache_argument(model, oscar_kv.OscarCache(model, profile)))
    tensors = {str(layer): torch.cat(prefill.call_args_list[layer].args[1:4], 1).bfloat16() for layer in LAYERS}
    safetensors.torch.save_file(tensors, Path(folder, "activations.safetensors"))


if __name__ == "__main__":
    capture(sys.argv[1])
