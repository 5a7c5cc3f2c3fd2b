import dataclasses
import sys
import types

import pytest

from oscar_kv.errors import OscarError
from oscar_kv.serving.patching import Patches


@pytest.fixture
def server(monkeypatch):
    class Pool:
        def take(self, request, tokens, *, exact=False):
            return request, tokens, exact

        @classmethod
        def create(cls, size):
            return cls, size

        @staticmethod
        def double(size):
            return 2 * size

    module = types.ModuleType("server.pool")
    module.Pool, Pool.__module__ = Pool, module.__name__
    monkeypatch.setitem(sys.modules, "server", types.ModuleType("server"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.fixture
def patches(server):
    return Patches("server", "Server 1.0")


def test_hooks_wrap_methods_of_every_kind_only_once_applied(server, patches):
    patches.around("pool:Pool.take")(lambda original, pool, request, tokens, **more: original(pool, request, -tokens))
    patches.around("pool:Pool.create")(lambda original, size: original(size + 1))
    patches.around("pool:Pool.double")(lambda original, size: original(size) + 1)
    patches.check()
    assert server.Pool().take("a", 1) == ("a", 1, False)
    patches.apply()
    patches.check()
    assert server.Pool().take("a", tokens=1) == ("a", -1, False)
    assert (server.Pool().create(1), server.Pool().double(1)) == ((server.Pool, 2), 3)


@pytest.mark.parametrize(
    ("hook", "name"),
    [
        (lambda original, pool, request, count, **more: None, "count"),
        (lambda original, pool, tokens, request, **more: None, "tokens"),
        (lambda original, pool, request, tokens, limit, **more: None, "limit"),
        (lambda original, pool, request, tokens: None, "exact"),
        (lambda original, pool, *rest: None, "exact"),
        (lambda original, *rest, strict, **more: None, "strict"),
    ],
)
def test_a_changed_parameter_is_refused_in_one_line(patches, hook, name):
    patches.around("pool:Pool.take")(hook)
    with pytest.raises(OscarError, match=rf"^[^\n]*server.pool:Pool.take: [^\n]*`{name}`[^\n]*Server 1.0.$"):
        patches.check()


def test_a_missing_target_leaves_the_others_unpatched(server, patches):
    patches.around("pool:Pool.double")(lambda original, size: 0)
    patches.around("pool:Pool.gone")(lambda original: 0)
    with pytest.raises(OscarError, match=r"Pool.gone: it is missing"):
        patches.apply()
    assert server.Pool.double(1) == 2


def test_a_stub_becomes_the_servers_own_and_may_omit_only_defaults(server, patches):
    @patches.calls("pool:Pool")
    class Pool:
        def take(self, request, tokens): ...

    assert Pool is server.Pool
    with pytest.raises(OscarError, match="`tokens`"):
        patches.calls("pool:Pool.take")(lambda self, request: None)


def test_a_stub_of_a_dataclass_names_fields_that_exist(server, patches):
    class Batch:
        seq_lens: list

    server.Batch = dataclasses.make_dataclass("Batch", ["seq_lens", "more"])
    assert patches.calls("pool:Batch")(Batch) is server.Batch
    server.Batch = dataclasses.make_dataclass("Batch", ["lengths"])
    with pytest.raises(OscarError, match="seq_lens: it is missing"):
        patches.calls("pool:Batch")(Batch)


def test_an_override_must_still_override(server, patches):
    class Ours(server.Pool):
        def take(self, request, tokens, **more): ...

        def give(self): ...

    assert patches.overrides(server.Pool, own=("give",))(Ours) is Ours
    with pytest.raises(OscarError, match=r"server.pool:Pool.give: it is missing"):
        patches.overrides(server.Pool)(Ours)
    server.Pool.take = lambda self, request, budget: None
    with pytest.raises(OscarError, match="`tokens`"):
        patches.overrides(server.Pool, own=("give",))(Ours)


def test_annotations_are_no_method_on_python_3_14(server, patches):
    class Ours(server.Pool):
        def __annotate_func__(format): ...

    assert patches.overrides(server.Pool)(Ours) is Ours
