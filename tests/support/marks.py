import pytest

# For tests of the server whose subject changes when a step gives several tokens.
with_drafts_too = pytest.mark.parametrize("server", ["plain", "medusa"], indirect=True)


def slow_but_for(quick, cases):
    """Parameters for a test with costly cases, of which the first set runs only the `quick`."""
    assert set(quick) < set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
