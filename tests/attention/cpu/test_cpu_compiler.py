import os
import subprocess
import sys

import pytest

from oscar_kv.attention.cpu import compiler


@pytest.mark.parametrize(
    ("triple", "processor", "machine"), [("aarch64-linux-gnu", "generic", 183), ("x86_64-linux-gnu", "x86-64", 62)]
)
def test_the_oldest_processors_need_no_library(triple, processor, machine):
    image = compiler.compile_for((triple, processor, ""))
    assert int.from_bytes(image[18:20], "little") == machine  # in the ELF header
    sections = compiler._llvm().ObjectFileRef.from_data(image).sections()
    symbols = next(section.data() for section in sections if section.name() == b".symtab")
    entries = [symbols[at : at + 24] for at in range(24, len(symbols), 24)]
    assert entries and all(entry[6:8] != b"\0\0" for entry in entries)  # section 0 has the undefined symbols


def test_a_build_is_kept_renewed_when_damaged_and_needs_no_folder(tmp_path, monkeypatch):
    built, target = [], compiler.host()
    monkeypatch.setattr(compiler, "compile_for", lambda target: built.append(target) or b"code")
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path))
    assert (compiler.build(target), compiler.build(target), len(built)) == (b"code", b"code", 1)
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert (compiler.build(target), compiler.build(target), len(built)) == (b"code", b"code", 2)
    compiler.build((target[0], "another", ""))
    assert len(built) == 3
    monkeypatch.setenv("OSCAR_KV_CACHE", str(file))
    with pytest.warns(UserWarning, match="OSCAR_KV_CACHE"):
        assert compiler.build(target) == b"code"


_FORK = """
import os, signal, sys, torch
from oscar_kv.attention import *
from oscar_kv.codec.synthetic import random_layer_codec
assert "llvmlite" not in sys.modules
torch.set_num_threads(2)
spec = LayerSpec(random_layer_codec(32, 2), 2, Windows(1, 1), torch.float32)
store, tokens = open_store(spec, *spec.allocate(1, 1, "cpu")), torch.randn(3, 9, 2, 32)
batch = PrefillBatch(BlockTable(torch.zeros(1, 1, dtype=torch.int32), 64), (QueryRange(0, 0, 9),))
want = store.prefill(*tokens, batch, Scoring(1.0))
if not os.fork():
    signal.alarm(60)
    os._exit(not store.prefill(*tokens, batch, Scoring(1.0)).equal(want))
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_llvm_loads_late_and_a_forked_child_can_attend():
    subprocess.run([sys.executable, "-c", _FORK], check=True)
