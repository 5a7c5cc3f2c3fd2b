import pytest

from tests.engines.vllm.relay import INSIDE, Relay


@pytest.fixture(scope="module")
def relay(request, tmp_path_factory):
    """A test that uses this runs in vLLM's interpreter."""
    relay = Relay(request.path, tmp_path_factory.mktemp("relay") / "log")
    yield relay
    relay.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if INSIDE or "relay" not in pyfuncitem.funcargs:
        return None
    pyfuncitem.funcargs["relay"].run(pyfuncitem.name)
    return True
