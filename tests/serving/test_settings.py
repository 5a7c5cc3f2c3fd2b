"""What the environment and `oscar-kv serve` may say."""

import pytest
from typer.testing import CliRunner

from oscar_kv import OscarError, calibrate
from oscar_kv.cli import build_app
from oscar_kv.profile.original import write_original
from oscar_kv.serving.profiles import request_of, require_profile
from oscar_kv.serving.settings import GROUP_SIZE, KEY_ROTATION, METHOD, VALUE_ROTATION, read_settings
from tests.tiny_models import tiny_model, tiny_tokenizer


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"SGLANG_OSCAR_K_ROTATION_PATH": "k.pt"}, "both or neither"),
        (
            {"SGLANG_OSCAR_K_ROTATION_PATH": "k", "SGLANG_OSCAR_V_ROTATION_PATH": "v", "OSCAR_KV_PROFILE": "p"},
            "Keep one",
        ),
        ({"SGLANG_MIXED_KV_RECENT_TOKENS": "-1"}, "a number of tokens"),
        ({"OSCAR_KV_WINDOW_BITS": "4"}, "8 or 16"),
        ({"OSCAR_KV_SINK": "many"}, "a number of tokens"),
        ({"OSCAR_KV_RECENT": " "}, "is empty"),
        ({"OSCAR_KV_SINK": "8", "SGLANG_MIXED_KV_PREFIX_TOKENS": "64"}, "contradicts SGLANG_MIXED_KV_PREFIX_TOKENS=64"),
        ({"OSCAR_KV_RECENT": "8", "SGLANG_ENABLE_MIXED_KV_WINDOWS": "0"}, "contradicts SGLANG_ENABLE"),
        ({"SGLANG_OSCAR_ABSORB_V_ROTATION": "maybe"}, "0 or 1"),
        ({"OSCAR_KV_PROFILE": ""}, "is empty"),
        ({KEY_ROTATION: "", VALUE_ROTATION: " "}, "is empty"),
        ({"SGLANG_OSCAR_K_CLIP_RATIO": ""}, "is empty"),
        ({"OSCAR_KV_BITS": "three"}, "a number such as 3"),
        ({"OSCAR_KV_BITS": "8"}, "OSCAR_KV_BITS, or --bits: 8.0 bits are out of range"),
        ({"OSCAR_KV_BITS": "3", "OSCAR_KV_PROFILE": "p"}, "its own bits"),
        ({"OSCAR_KV_BITS": "3", "OSCAR_KV_METHOD": "PAPER"}, "not paper"),
        ({"OSCAR_KV_SINK_ENTRIES": "0"}, "from 1 up"),
        ({"SGLANG_LLOYD_MAX": "1"}, "does not have"),
    ],
)
def test_bad_variables(variables, words):
    with pytest.raises(OscarError, match=words):
        read_settings(variables)


@pytest.mark.parametrize("method", ["paper", "refined"])
def test_the_originals_files_take_the_group_size_with_either_method(tmp_path, method):
    model = tiny_model("qwen3", head_dim=64)
    keys, values = write_original(calibrate(model, tiny_tokenizer(), method="paper", tokens=1024), tmp_path)
    variables = {KEY_ROTATION: str(keys), VALUE_ROTATION: str(values), GROUP_SIZE: "32", METHOD: method}
    profile = require_profile(request_of(str(tmp_path), read_settings(variables)), model.config)
    assert (profile.method, profile.layers[0].key.group_size, profile.layers[0].key.clip) == (method, 32, 1.0)


def test_the_windows_take_our_names_or_the_originals():
    ours = {"OSCAR_KV_SINK": "0", "OSCAR_KV_RECENT": "32"}
    originals = {"SGLANG_MIXED_KV_PREFIX_TOKENS": "0", "SGLANG_MIXED_KV_RECENT_TOKENS": "32"}
    for settings in map(read_settings, (ours, originals, ours | originals)):
        assert (settings.sink, settings.recent, settings.without_effect) == (0, 32, ())


def test_the_originals_ways_to_say_off():
    off = dict.fromkeys(("SGLANG_ENABLE_MIXED_KV_WINDOWS", "SGLANG_OSCAR_K_CLIP_RATIO", "SGLANG_LLOYD_MAX"), "0")
    settings = read_settings(off)
    assert (settings.sink, settings.recent, settings.key_clip) == (0, 0, 1.0)


@pytest.mark.parametrize("flags", [["m", "--kv-cache-dtype", "auto"], ["m", "--kv-cache-d=auto"], ["--tp", "2", "m"]])
def test_serve_refuses_flags_that_would_change_the_cache_or_the_model(flags):
    with pytest.raises(OscarError, match=r"itself|come before"):
        CliRunner().invoke(build_app(), ["serve", *flags], catch_exceptions=False)
