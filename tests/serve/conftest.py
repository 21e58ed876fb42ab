import json

import pytest

from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.heads import make_heads, write_heads
from tests.support.servers import ORIGIN, SMALL_FLAGS, serving


@pytest.fixture(scope="session")
def served_adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return {"7": write_lora(folder / "lora"), "soft": write_soft_prompt(folder / "soft")}


@pytest.fixture(scope="session")
def medusa_flags(tmp_path_factory):
    """The heads are random, so it takes many guesses for some to be right."""
    heads = write_heads(tmp_path_factory.mktemp("heads"), make_heads())
    choices = [[rank] for rank in range(10)] + [[0, 0], [0, 1], [1, 0], [0, 0, 0]]
    return f"--medusa={heads}", f"--medusa-choices={json.dumps(choices)}"


@pytest.fixture(scope="session")
def plain_server(tiny_folder, served_adapters):
    adapters = [f"--adapter={name}={path}" for name, path in served_adapters.items()]
    with serving(tiny_folder, *SMALL_FLAGS, *adapters, f"--allowed-origins={ORIGIN}") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def medusa_server(tiny_folder, served_adapters, medusa_flags):
    adapters = [f"--adapter={name}={path}" for name, path in served_adapters.items()]
    flags = *adapters, *medusa_flags, "--enable-prompt-tokens-details"
    with serving(tiny_folder, *SMALL_FLAGS, *flags) as server:
        server.post("/v1/completions", prompt="a", max_tokens=200, ignore_eos=True, seed=0)
        assert server.metric("accepted_tokens_total") > 0
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(request):
    """The plain server, and for a test marked `with_drafts_too` then the one with Medusa."""
    server = request.getfixturevalue(f"{getattr(request, 'param', 'plain')}_server")
    yield server
    server.wait_until_idle()
