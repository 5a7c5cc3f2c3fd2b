"""Each family on a GPU, with the fused kernels, SGLang's own for the other layers, graphs and the overlap scheduler.

OSCAR_KV_SGLANG_PYTHON must name an interpreter whose SGLang runs there. The reference is float32 on the CPU.
"""

import copy
import dataclasses
import functools
import json
import os
import re

import pytest

from tests.engines.sglang import families
from tests.engines.sglang.families import FAMILIES, replay
from tests.engines.sglang.servers import CHUNK
from tests.tiny_models import random_profile, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

FLAGS = ["--chunked-prefill-size", CHUNK, "--dtype", "bfloat16", "--mem-fraction-static", 0.97, "--skip-server-warmup"]
FLAGS += ["--sampling-backend", "pytorch", "--grammar-backend", "none", "--decode-log-interval", 1]
FLAGS += ["--prefill-decode-interval", 0]  # or Qwen3-VL's two requests would never decode together
CARD = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
NAMES = [name for name, family in FAMILIES.items() if not family.variables]
CLOSE = 0.05  # for the median, as rounding to bfloat16 tips codes and experts
CEILING = 0.1  # however noisy bfloat16 is: the worst family measured 0.073, and a wrong history gives 0.2


@pytest.fixture(scope="module", params=families.chosen(NAMES, NAMES))
def family(request):
    family = FAMILIES[request.param]
    # On a GPU, Llama 4 has its experts and its norms too, and its chunks are whole pages.
    more = {"interleave_moe_layer_step": 1, "num_local_experts": 4, "use_qk_norm": True, "attention_chunk_size": 128}
    return dataclasses.replace(family, config=family.config | more) if request.param == "llama4" else family


@pytest.fixture(scope="module")
def served(family, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if family.kind == "gemma4":
            patch.setattr(families, "tiny_model", calm_gemma4)
        if family.kind in ("gemma4", "olmo", "phi3"):  # at 2 bits, the codes that bfloat16 tips can pass CEILING
            patch.setattr(families, "random_profile", functools.partial(random_profile, bits=4))
        if family.kind in ("gpt_oss", "kimi_linear"):
            patch.setattr(families, "save", functools.partial(in_bfloat16, families.save))
        return families.serve(family, tmp_path_factory.mktemp("family"), FLAGS, **CARD)


def in_bfloat16(save, family, folder):
    """SGLang builds these in their checkpoint's dtype, whatever --dtype says."""
    model = save(family, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    return model


def calm_gemma4(*arguments, **config):
    """It does not scale its scores, so with random weights bfloat16 alone moves a log-probability by up to 0.5.

    With the usual scale and 4 bits that is under 0.03, while a wrong history moves one by 0.2.
    """
    model = tiny_model(*arguments, **config)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    return model


def errors(served, names, **options):
    """By turn, the median error of the server and that of transformers' own model in bfloat16."""
    narrow, turns, found = copy.copy(served), served.turns, {}
    narrow.model = copy.deepcopy(served.model)
    for weight in narrow.model.parameters():  # but not RoPE's frequencies
        weight.data = weight.data.bfloat16()
    earlier = {"hit": "outside", "other image again": "other image", "hit on an answer": "long answer"}
    for name in names:
        exact, own = (
            replay(one, turns[name], earlier=turns.get(earlier.get(name)), **options) for one in (served, narrow)
        )
        found[name] = [float((exact - other).abs().median()) for other in (turns[name].answer.logprobs, own)]
    print(found)
    return zip(*found.values(), strict=True)


def assert_close(served, names, **options):
    server, bfloat16 = errors(served, names, **options)
    assert max(server) < min(max(CLOSE, 2 * max(bfloat16)), CEILING)
    return server


def test_it_runs_fused_and_in_graphs(served):
    assert "fused attention" in served.log and re.search("Decode batch.*cuda graph: True", served.log)


def test_inside_the_windows_it_is_the_stock_cache(served):
    assert_close(served, ["inside"], packed=False)


def test_outside_them_it_is_oscar_cache_through_hits_and_retractions(served, family):
    turns = served.turns
    assert turns["hit"].answer.cached == (640 if family.states else 448)
    assert sum(turn.answer.retractions for turn in turns.values()) >= 1
    packed = assert_close(served, names := [name for name in turns if name not in ("inside", "between")])
    stock = [
        float((replay(served, turns[name], packed=False) - turns[name].answer.logprobs).abs().median())
        for name in names
    ]
    print(f"From the stock cache: {stock}")
    assert sum(packed) < sum(stock)
    assert family.images != "served" or turns["other image"].answer.cached == 0
