"""Loading models, and the one-line errors around it."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pytest
import torch
import transformers

from oscar_kv import OscarError, calibrate, models
from oscar_kv.profile import ModelIdentity
from tests.tiny_models import as_fp8, save_tiny_model, tiny_config, tiny_model

_REPLIES = {"gated": (403, "GatedRepo"), "misspelt": (404, "RepoNotFound"), "private": (401, "RepoNotFound")}
# The Hub's client reads its address on import, so it runs in a process of its own.
_CLIENT = """
import json, sys, time
from oscar_kv import OscarError, models
time.sleep = lambda seconds: None  # the client's pauses between attempts
messages = {}
for name in sys.argv[1:]:
    try:
        models.load_model(name)
    except OscarError as error:
        messages[name] = str(error)
print(json.dumps(messages))
"""


class _Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        kind = next((kind for kind in _REPLIES if f"/{kind}" in self.path), None)
        if kind is None:
            self.connection.shutdown(socket.SHUT_RDWR)  # as a broken network would
            return
        self.send_response(_REPLIES[kind][0])
        self.send_header("X-Error-Code", _REPLIES[kind][1])
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


def test_hub_failures_are_one_line_with_the_cause_and_the_fix(tmp_path):
    expected = {
        "org/gated": ("is gated", "hf auth login"),
        "org/misspelt": ("neither a folder nor a repository", "spelling"),
        "org/private": ("neither a folder nor a repository", "hf auth login"),
        "./no/such/folder": ("neither a folder nor a repository", "spelling"),
        "org/unreachable": ("Cannot reach", "Check the network"),
    }
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        try:
            client = subprocess.run(
                [sys.executable, "-c", _CLIENT, *expected], env=inherited | own, capture_output=True, text=True
            )
        finally:
            hub.shutdown()
    assert client.returncode == 0, client.stderr
    messages = json.loads(client.stdout)
    for name, parts in expected.items():
        assert all(part in messages[name] for part in (name, *parts)), messages[name]
        assert "\n" not in messages[name]


def _raise(error):
    raise error


@pytest.mark.parametrize(
    "allocate",
    [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60), lambda: _raise(torch.OutOfMemoryError())],
    ids=["torch", "python", "gpu"],
)
def test_out_of_memory(allocate):
    with pytest.raises(OscarError, match="Out of memory with org/model"), models.explained("org/model"):
        allocate()


@pytest.mark.gpu
def test_out_of_gpu_memory():
    with pytest.raises(OscarError, match="Out of memory"), models.explained("org/model"):
        torch.empty(2**42, dtype=torch.uint8, device="cuda")


def test_other_errors_keep_their_traceback():
    with pytest.raises(ZeroDivisionError), models.explained("org/model"):
        _raise(ZeroDivisionError())


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_without_bfloat16_instructions_gets_float32(tmp_path, monkeypatch, native, expected):
    monkeypatch.setattr(models.loading, "_has_bfloat16_instructions", lambda: native)
    name = save_tiny_model(tmp_path, dtype=torch.bfloat16)
    assert models.load_model(name, device="cpu")[0].dtype == expected
    assert models.load_model(name, device="cpu", dtype="float16")[0].dtype == torch.float16


def _remove(pattern):
    return lambda folder: [file.unlink() for file in folder.glob(pattern)]


def _own_code(folder):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_remove("config.json"), "not a model's folder"),
        (_remove("tokenizer*"), "tokenizer"),
        (_remove("*.safetensors"), "Cannot load the weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 999), "Cannot load the weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load the config"),
        (lambda folder: tiny_config(num_hidden_layers=3).save_pretrained(folder), "lacks 9 of its weights"),
        (_own_code, "its own Python code"),
    ],
)
def test_damaged_folders(tmp_path, damage, message):
    name = save_tiny_model(tmp_path)
    damage(tmp_path)
    with pytest.raises(OscarError, match=message):
        models.load_model(name)


@pytest.mark.parametrize("arguments", [{"dtype": "int4"}, {"device": "gpu"}, {"device": "cuda:99"}, {"device": "meta"}])
def test_bad_arguments(arguments):
    with pytest.raises(OscarError, match="There is no d"):
        models.load_model("never-read", **arguments)


def test_a_config_class_that_an_engine_registered_is_passed_over(model_folder, monkeypatch):
    class Theirs(transformers.PreTrainedConfig):
        model_type = "qwen3"

    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "qwen3", Theirs)
    assert type(transformers.AutoConfig.from_pretrained(model_folder)) is Theirs
    config = models.load_config(model_folder)
    assert (type(config), config.name_or_path) == (transformers.Qwen3Config, model_folder)


def _quantized(folder, settings, scale):
    save_tiny_model(folder, hidden_size=128, intermediate_size=128, num_key_value_heads=4, dtype=torch.bfloat16)
    as_fp8(folder, settings, scale)
    return str(folder)


def test_an_fp8_checkpoint_is_the_model_that_it_was_made_from(tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    model, tokenizer = models.load_model(_quantized(tmp_path, settings, "_scale_inv"), device="cpu")
    original = tiny_model(hidden_size=128, intermediate_size=128, num_key_value_heads=4, dtype=torch.bfloat16)
    profile = calibrate(model, tokenizer, tokens=512)
    assert "layer 0 key" in profile.identity.fingerprint
    assert not profile.identity.differences(ModelIdentity.from_model(original))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "needs a package that is missing.*gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "needs a package that is missing.*optimum"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "cannot read the 'modelopt' weights"),
        (None, "cannot read the scaled weights"),
    ],
)
def test_weights_that_cannot_be_read_say_what_they_need(tmp_path, settings, message):
    with pytest.raises(OscarError, match=message):
        models.load_model(_quantized(tmp_path, settings, "_scale"), device="cpu")
