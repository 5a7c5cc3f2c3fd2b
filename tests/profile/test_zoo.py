"""The real clients of both hubs, against a loopback server."""

import dataclasses
import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub.constants
import pytest
import torch

from oscar_kv import OscarError, load_profile
from oscar_kv.profile.original import PER_HEAD, read_original
from oscar_kv.profile.zoo import pull, zoo_profile
from oscar_kv.profile.zoo_sources import open_source
from oscar_kv.resolve import resolve_profile
from tests.cli.helpers import run
from tests.profile.helpers import KEY_FILE, rotation_states, write_pair

pytestmark = pytest.mark.usefixtures("empty_cache")

TINY, LARGE = "Tiny-1B/seq20000_prompt83_group128", "Qwen3-32B/seq16000_prompt69_group128"
HUB, SCOPE = "Zhongzhu/OSCAR-RotationZoo", "togethercomputer/OSCAR-RotationZoo"


@pytest.fixture
def zoo(tmp_path):
    root = tmp_path / "zoo"
    for seed, folder in enumerate([TINY, LARGE, "Tiny-1B/other_group64", "Flat"]):
        write_pair(root / folder, rotation_states(size=128 if folder == "Tiny-1B/other_group64" else 32, seed=seed))
    (root / "Latent" / "c_kv").mkdir(parents=True)
    (root / "Latent" / "c_kv" / "layer_0.pt").touch()
    (root / "README.md").touch()
    return root


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url, root = urlsplit(self.path), self.server.root
        path = unquote(url.path)
        files = {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}
        self.server.requests.append(path)
        if path == f"/api/models/{HUB}/tree/main":
            body = json.dumps([{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in files.items()])
        elif path.startswith(f"/{HUB}/resolve/"):
            body = files.get(path.split("/", 5)[5])
        elif path == f"/api/v1/models/{SCOPE}/repo/files":
            listed = [{"Type": "blob", "Path": name, "Size": len(content)} for name, content in files.items()]
            body = json.dumps({"Code": 200, "Success": True, "Data": {"Files": listed}})
        elif path == f"/api/v1/models/{SCOPE}/repo":
            body = files.get(parse_qs(url.query)["FilePath"][0])
        else:
            body = None
        self.send_response(404 if body is None else 200)
        body = body.encode() if isinstance(body, str) else body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(zoo, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.requests = zoo, []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def only_this_server(host, port, *rest, **options):
        assert (host, port) == server.server_address, f"a client tried to reach {host}:{port}"
        return resolve(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"  # HF_ENDPOINT sets this too, at import
    hub = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (hub | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    for name, value in {"ENDPOINT": address, "DOWNLOAD_INTRA_CLOUD": "false", "API_MAX_RETRIES": "0"}.items():
        monkeypatch.setenv(f"MODELSCOPE_{name}", value)
    for name in ("MODELSCOPE_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "modelscope"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    if config := sys.modules.get("modelscope_hub.config"):
        config.set_default_config(None)  # it keeps the endpoint of its first use
    huggingface_hub.close_session()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["huggingface", "modelscope", "folder"])
def source(request, zoo):
    if request.param == "modelscope":
        pytest.importorskip("modelscope_hub")
    return zoo if request.param == "folder" else request.param


def assert_from(profile, folder):
    expected = torch.load(folder / KEY_FILE, weights_only=True)["layers"][1]["rotation"]
    assert torch.equal(profile.layers[1].key.forward[0], expected)


def test_list(source):
    rows = json.loads(run(f"zoo list --from {source} --json"))
    assert [(row["folder"], row["group_size"], row["value_clip"]) for row in rows] == [
        ("Flat", 128, 0.92),
        (LARGE, 128, 0.96),
        ("Tiny-1B/other_group64", 64, 0.92),
        (TINY, 128, 0.92),
    ]
    assert run(f"zoo list --from {source}").splitlines()[2].split() == ["Qwen3-32B", LARGE, "128", "0.96", "0.96"]


def test_pull(source, zoo, server, tmp_path):
    kept = run(f"zoo pull qwen/QWEN3-32b --from {source}").strip()
    assert_from(profile := load_profile(kept), zoo / LARGE)
    assert (profile.identity.name, profile.layers[0].value.clip) == ("Qwen3-32B", 0.96)
    assert bool(server.requests) == (source != zoo)
    run(f"zoo pull Tiny-1B/other_group64 --from {source} -o {tmp_path}/chosen")
    assert load_profile(tmp_path / "chosen").layers[0].key.group_size == 64


def test_a_damaged_download_does_not_replace_a_good_one(source, zoo):
    kept = run(f"zoo pull Tiny-1B --from {source}").strip()
    before = load_profile(kept).layers[0].key.forward
    (zoo / TINY / KEY_FILE).write_bytes((zoo / TINY / KEY_FILE).read_bytes()[:-99])
    with pytest.raises(OscarError, match="cut short"):
        run(f"zoo pull Tiny-1B --from {source}")
    assert torch.equal(load_profile(kept).layers[0].key.forward, before)


def test_profile_zoo_pulls_once_and_never_calibrates(model_folder, zoo, server, empty_cache):
    assert_from(resolve_profile(model_folder, profile="zoo"), zoo / TINY)
    server.requests.clear()
    assert resolve_profile(model_folder, profile="zoo", method="refined").layers[0].key.rounding == "feedback"
    assert "Tiny-1B" in run(f"profile show zoo --model {model_folder}")
    assert not server.requests
    assert not (empty_cache / "profiles").exists()


@pytest.mark.parametrize("model", ["/hub/models--Org--Tiny-1B/snapshots/0123", "models/Tiny-1B/", "Org/Tiny-1B"])
@pytest.mark.parametrize("inside", ["", "Tiny-1B", TINY])
def test_names_of_models_and_parts_of_a_zoo(zoo, model, inside):
    assert_from(load_profile(run(f"zoo pull {model} --from {zoo / inside}").strip()), zoo / TINY)


def test_refusals(zoo, tmp_path):
    write_pair(zoo / "Tiny-1B" / "seq1_prompt1_group128")
    (tmp_path / "nothing").mkdir()
    for line, message in [
        ("pull Qwen/Qwen3-32B-Base", r"has no Qwen3-32B-Base \(nearest: Qwen3-32B\)"),
        ("pull Tiny-1B", "several sets"),
        ("list --from huggingface:nobody/nothing", r"missing or private \(HTTP 404\)"),
        ("list --from huggingface:../x", "not a repository's id"),
        (f"list --from {tmp_path}/absent", "no folder"),
        (f"list --from {tmp_path}/nothing", "holds no"),
    ]:
        with pytest.raises(OscarError, match=message):
            run(f"zoo {line}")


def test_no_network(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OscarError, match=r"Cannot read the Zoo .*offline.*--from FOLDER"):
        run("zoo pull Tiny-1B")


def test_modelscope_is_an_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(OscarError, match=r"\[modelscope\]"):
        run("zoo list --from modelscope")


def add_pair_for_each_head(folder):
    states = rotation_states(seed=9)
    for entry in (entry for state in states for entry in state["layers"].values()):
        entry["rotation"] = torch.stack([entry["rotation"], entry["rotation"].flip(0)])
        del entry["eigenvalues"]
    write_pair(folder, [state | {"format_version": 2} for state in states], PER_HEAD)


def test_the_pair_for_each_head_is_taken_and_named(zoo, capsys):
    add_pair_for_each_head(zoo / TINY)
    for read in (lambda: load_profile(zoo / TINY), lambda: pull("Tiny-1B", open_source("huggingface"))[0]):
        assert read().layers[0].key.heads == 2
        assert "k_rotation_perhead.pt and v_rotation_perhead.pt" in capsys.readouterr().err
    read_original(zoo / TINY / KEY_FILE, zoo / TINY / PER_HEAD[1])
    assert "lies beside it" in capsys.readouterr().err


@pytest.mark.parametrize("heads", [1, 2])
def test_a_shared_rotation_that_an_older_release_cached_is_pulled_again_once(zoo, server, heads):
    old, path = pull(folder := "Tiny-1B/other_group64", open_source("huggingface"))
    dataclasses.replace(old, origin={name: item for name, item in old.origin.items() if name != "files"}).save(path)
    if heads == 2:
        add_pair_for_each_head(zoo / folder)
    server.root = zoo / "Latent"
    with pytest.raises(OscarError, match="holds no"):
        zoo_profile("Tiny-1B")
    server.root = zoo
    found, asked = zoo_profile("Tiny-1B"), len(server.requests)
    assert (found.layers[0].key.heads, found.origin["folder"]) == (heads, folder)
    zoo_profile("Tiny-1B")
    assert len(server.requests) == asked
