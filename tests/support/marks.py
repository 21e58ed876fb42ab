import pytest


def slow_but_for(quick, cases):
    """Parameters for a test with costly cases, of which the first set runs only the `quick`."""
    assert set(quick) < set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
