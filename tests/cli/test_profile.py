import json
import shutil

import pytest

from oscar_kv import OscarError, load_profile
from tests.cli.helpers import run
from tests.profile.helpers import write_pair

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_show_import_and_export(model_folder, tmp_path):
    pair = write_pair(tmp_path / "pair")
    run(f"profile import {pair} -o {tmp_path}/a --model {model_folder} --key-clip 0.9")
    shown = json.loads(run(f"profile show {tmp_path}/a --json"))
    assert (shown["method"], shown["model"]["model_type"], shown["bits_per_element"]) == ("paper", "qwen3", 3)
    assert [layer["key"]["clip"] for layer in shown["layers"]] == [0.9, 0.9]
    assert "layers 0-1: 2 bits, groups of 32, minmax rounding, clip 0.92" in run(f"profile show {tmp_path}/a")
    printed = run(f"profile export {tmp_path}/a -o '{tmp_path}/my out'")
    assert f"SGLANG_OSCAR_K_ROTATION_PATH='{tmp_path}/my out/k_rotation_qqt_r_h_pbr.pt'\n" in printed
    assert "SGLANG_OSCAR_K_CLIP_RATIO=0.9\n" in printed
    files = " ".join(sorted(map(str, pair.iterdir())))
    run(f"profile import {files} -o {tmp_path}/b --model {model_folder} --method refined")
    assert load_profile(tmp_path / "b").layers[0].value.rounding == "feedback"
    for line, message in [
        (f"import {pair} -o {tmp_path}/c --method refined", "--model"),
        (f"import {pair} -o {pair}/k_rotation_qqt_r_h_pbr.pt", "safetensors"),
        ("show zoo", "--model"),
        (f"show --model {model_folder}", "no cached profile"),
    ]:
        with pytest.raises(OscarError, match=message):
            run(f"profile {line}")


def test_show_prints_no_control_codes_from_a_file(model_folder, tmp_path):
    name = shutil.copytree(model_folder, tmp_path / "[red]\x1b[2J")
    run(f"profile import {write_pair(tmp_path / 'pair')} -o {tmp_path}/a --model '{name}'")
    assert "[red]?[2J" in run(f"profile show {tmp_path}/a")
