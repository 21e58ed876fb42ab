import pytest
from safetensors.numpy import load_file


@pytest.fixture(scope="module")
def old(tiny_folder):
    return load_file(tiny_folder / "model.safetensors")


@pytest.fixture(scope="module")
def new(old):
    from tests.support.tiny_models import changed

    return changed(old)


@pytest.fixture(scope="module")
def new_folder(tiny_folder, tmp_path_factory):
    from tests.support.tiny_models import write_changed

    return write_changed(tiny_folder, tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def expected(llm, new_folder):
    from jaxllm import LLM
    from tests.support.engines import tokens
    from tests.support.updates import OPTIONS, PARAMS, PROMPT

    with LLM(new_folder, **OPTIONS) as fresh:
        results = {"old": llm.generate(PROMPT, PARAMS), "new": fresh.generate(PROMPT, PARAMS)}
    assert tokens(results["old"]) != tokens(results["new"])
    return results


@pytest.fixture(scope="module")
def engines(tiny_folder):
    from jaxllm import LLM
    from tests.support.updates import OPTIONS

    started = {}
    yield (
        lambda size: (
            started.get(size)
            or started.setdefault(size, LLM(tiny_folder, tensor_parallel_size=size, **OPTIONS))
        )
    )
    for each in started.values():
        each.close()


@pytest.fixture
def engine(request, engines, old):
    llm = engines(getattr(request, "param", 1))
    llm.wake_up()
    llm.update_weights(old)
    llm.resume()
    return llm
