"""Each family in a real server on the CPU. OSCAR_KV_TEST_LONG=1 adds those that CI has no time for."""

import dataclasses
import functools
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines.sglang import families
from tests.engines.sglang.families import FAMILIES, replay
from tests.engines.sglang.servers import LONG, random_tokens

pytestmark = pytest.mark.sglang

IN_CI = ["smollm3", "qwen3_5_vl", "gpt_oss", "llama4", "gemma3_vl", "gemma4", "mimo_v2"]
EXACT, CLOSE = 2e-3, 0.02  # arithmetic in another order tips a few codes


@pytest.fixture(scope="module", params=families.chosen(IN_CI))
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def served(family, tmp_path_factory):
    return families.serve(family, tmp_path_factory.mktemp("family"))


def error(served, name, **options):
    turn = served.turns[name]
    found = float((replay(served, turn, **options) - turn.answer.logprobs).abs().max())
    print(name, options.get("packed"), found)
    return found


def test_inside_the_windows_it_is_the_stock_cache(served):
    """But for the windows' 8 bits, which show most in Gemma 4: its random weights have unscaled scores."""
    assert error(served, "inside") < EXACT
    assert error(served, "inside", packed=False) < error(served, "outside", packed=False) / 3


def test_outside_them_it_is_oscar_cache(served):
    assert error(served, "outside") < CLOSE < error(served, "outside", packed=False)


def test_the_closest_turn_is_exact(served):
    """A tipped code moves only some turns. A window that is one token short moves all, but by less than `CLOSE`."""
    turns = ("outside", "crowded-5", "crowded-6")
    assert any(error(served, name) < min(EXACT, error(served, name, recent=255) / 4) for name in turns)


def test_the_next_turn_hits(served, family):
    """Beside native states a hit takes every whole page of the last turn, and otherwise leaves the ring to compute."""
    assert served.turns["hit"].answer.cached == (640 if family.states else 448)
    assert error(served, "hit", earlier=served.turns["outside"]) < CLOSE


def test_a_hit_takes_in_the_last_answer(served, family):
    """Of 329 tokens. While it decodes, SGLang keeps a recurrent state at every 256th."""
    assert served.turns["hit on an answer"].answer.cached == {None: 64, "recurrent": 256}.get(family.states, 320)
    assert error(served, "hit on an answer", earlier=served.turns["long answer"]) < CLOSE


def test_retracted_requests_go_on(served):
    crowded = [name for name in served.turns if name.startswith("crowded")]
    assert sum(served.turns[name].answer.retractions for name in crowded) >= 1
    assert max(error(served, name) for name in crowded) < CLOSE


def test_images(served, family):
    """Two images under one prompt share no page and no sink. Those that attend ahead are refused."""
    if family.images == "served":
        names = "image", "other image", "other image again"
        first, other, again = (served.turns[name] for name in names)
        assert (first.answer.cached, other.answer.cached, again.answer.cached) == (0, 0, 640 if family.states else 384)
        assert max(error(served, names[0]), error(served, names[1]), error(served, names[2], earlier=other)) < CLOSE
        assert (first.answer.logprobs - other.answer.logprobs).abs().max() > CLOSE
    elif family.images:
        assert served.refusal.status_code == 400 and "image tokens attend to later ones" in served.refusal.text
    else:
        assert "image" not in served.turns


def test_the_start_up_line(served, family):
    (line,) = [line for line in served.log.splitlines() if "bits an element" in line]
    assert line.endswith("values folded") == family.folded
    assert ("of native states" in line) == bool(family.states)


def with_fp8_scales(save, family, folder):
    """Scales for an FP8 cache in a checkpoint whose weights stay unquantized, as a CPU has no FP8 products."""
    model = save(family, folder)
    weights = load_file(folder / "model.safetensors")
    skipped = [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]
    for layer, (side, scale) in itertools.product(range(4), {"k": 0.05, "v": 0.02}.items()):
        weights[f"model.layers.{layer}.self_attn.{side}_scale"] = torch.tensor(scale)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": skipped}
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(fields))
    return model


@pytest.mark.parametrize("name", ["gemma2", pytest.param("ministral", marks=LONG)])
def test_tritons_sliding_layers_are_exact(name, tmp_path, monkeypatch):
    """Gemma 2 brings FP8 scales. Ministral runs on the transformers backend, which counts its window otherwise."""
    if name == "gemma2":
        monkeypatch.setattr(families, "save", functools.partial(with_fp8_scales, families.save))
    family = dataclasses.replace(FAMILIES[name], variables={"TRITON_INTERPRET": 1, "OSCAR_KV_WINDOW_BITS": 16})
    served = families.serve(family, tmp_path, converse=lambda ask: ask("inside", random_tokens(100, seed=1), 4))
    assert error(served, "inside", packed=False) < EXACT


def crowd(ask):
    def converse(number):
        prompt = random_tokens((40, 330, 700, 1500)[number % 4], number)
        for turn in range(3):
            prompt = ask(f"{number}-{turn}", prompt, (4, 70, 12)[(number + turn) % 3]) + random_tokens(90, turn)

    with ThreadPoolExecutor(6) as clients:  # with more, nearly every history is evicted while its next turn waits
        list(clients.map(converse, range(32)))


@LONG
@pytest.mark.parametrize(
    ("name", "pool", "flag"),
    [
        ("gpt_oss", 9216, "--enable-mixed-chunk"),
        ("gpt_oss", 8192, "--disable-radix-cache"),
        ("qwen3_5", 5120, "--max-mamba-cache-size=13"),
    ],
)
def test_a_crowd_in_small_pools(name, pool, flag, tmp_path):
    """Windows evict cached pages, and native states run out. SGLang stops if anything is unaccounted for."""
    family = dataclasses.replace(FAMILIES[name], flags=("--max-total-tokens", pool, flag))
    served = families.serve(family, tmp_path, converse=crowd, SGLANG_TEST_RETRACT_INTERVAL=23, TEST_PAGES=tmp_path)
    fresh = [name for name, turn in served.turns.items() if not any(life[0][0] for life in turn.lives)]
    hits = sum(bool(turn.answer.cached) for turn in served.turns.values())
    assert len(served.turns) == 96 and len(fresh) >= 8 and (hits >= 5) == (flag != "--disable-radix-cache")
    assert "has history but no sink" not in served.log
    assert max(map(float, re.findall(r"full token usage: ([\d.]+)", served.log))) > 0.8
    assert max(error(served, name) for name in fresh) < EXACT  # on the server's own pages, once they are checked
