import shutil

import pytest
import torch

from oscar_kv import OscarError, load_profile
from oscar_kv.calibration.dumps import read_dumps
from tests.cli.helpers import run


@pytest.fixture
def dump(tmp_path):
    """Each tensor holds 100·layer + chunk."""
    for layer in (3, 11):
        for part, heads in (("q", 4), ("k", 2), ("v", 2)):
            (folder := tmp_path / "dump" / f"layer_{layer}" / part).mkdir(parents=True)
            for chunk in (0, 2, 10):
                torch.save(torch.full((5, heads, 16), 100 * layer + chunk).half(), folder / f"{chunk}.pt")
    return tmp_path / "dump"


def test_chunks_come_in_order_without_the_warm_up(dump):
    (dump / "notes.txt").touch()
    chunks = list(read_dumps(dump))
    assert [(layer, v.unique().item()) for layer, _, _, v in chunks] == [(3, 302), (3, 310), (11, 1102), (11, 1110)]
    assert [(t.shape[1], t.dtype) for t in chunks[0][1:]] == [(heads, torch.float32) for heads in (4, 2, 2)]


def test_a_dump_gives_the_papers_spectra(model_folder, tmp_path):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(3, 400, heads, 32, generator=generator) for heads in (4, 2, 2))
    for layer in (0, 1):
        for part, chunks in zip("qkv", (q, k, v), strict=True):
            (folder := tmp_path / f"layer_{layer}" / part).mkdir(parents=True)
            for number, chunk in enumerate(chunks):
                torch.save(chunk.clone(), folder / f"{number}.pt")
    run(f"calibrate {model_folder} --from-dump {tmp_path} --method paper -o {tmp_path}/profile")
    q, k, v = (part[1:].flatten(0, 1).double() for part in (q, k, v))
    queries = torch.einsum("thgi,thgj->hij", *[q.unflatten(1, (2, 2))] * 2) / (2 * len(q))
    weights = torch.einsum("thi,hij,thj->th", k, queries, k)
    values = torch.einsum("th,thi,thj->hij", weights / weights.sum(0), v, v)
    for side, moment in (("key", queries), ("value", values)):
        found = load_profile(tmp_path / "profile").statistics[f"layers.1.{side}.eigenvalues"]
        torch.testing.assert_close(found.double(), torch.linalg.eigvalsh(moment.mean(0)), rtol=1e-4, atol=0)


def replace(name, value):
    return lambda dump: torch.save(value, dump / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda dump: (dump / "layer_11/v/10.pt").unlink(), "layer_11/v lacks chunk 10"),
        (lambda dump: shutil.rmtree(dump / "layer_3/k"), "layer_3/k: No such file"),
        (lambda dump: [file.unlink() for file in dump.glob("layer_3/*/[12]*.pt")], "no chunk but the warm-up"),
        (lambda dump: (dump / "layer_03").mkdir(), "same number"),
        (lambda dump: (dump / "layer_3/q/2.pt").write_bytes(b"PK"), "cut short"),
        (replace("layer_3/q/2.pt", torch.ones(5, 64)), r"not a tensor \[tokens, heads, head size\]"),
        (replace("layer_3/q/2.pt", torch.ones(5, 4, 16) / 0), "finite"),
        (replace("layer_3/q/2.pt", {"q": 1}), "not a tensor"),
        (replace("layer_3/q/2.pt", torch.ones(6, 4, 16)), "do not fit"),
        (replace("layer_11/q/2.pt", torch.ones(5, 8, 16)), "do not fit"),
    ],
)
def test_unsound_dumps(dump, change, message):
    change(dump)
    with pytest.raises(OscarError, match=message):
        list(read_dumps(dump))


def test_the_folder_above_a_dump(dump):
    with pytest.raises(OscarError, match=f"Use {dump}"):
        read_dumps(dump.parent)
