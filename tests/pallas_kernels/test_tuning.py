import tomllib

import pytest

from pallas_kernels import tuning
from pallas_kernels.target import Target


def test_an_architectures_own_rule_comes_first_and_only_for_its_shape(monkeypatch):
    rule = {"when": {"outputs": 64, "max_inputs": 512}, "use": {"rows": 7}}
    tables = {"sm90": {"gemv": [rule]}, "default": tuning._read("default")}
    monkeypatch.setattr(tuning, "_read", lambda name: tables.get(name, {}))

    def rows(capability, outputs, inputs):
        shape = {"weight_bits": 16, "outputs": outputs, "inputs": inputs}
        return tuning.block_sizes("gemv", Target(capability), **shape)["rows"]

    assert rows(90, 64, 512) == 7
    assert [rows(90, 64, 513), rows(90, 32, 512), rows(80, 64, 512)] == [4] * 3
    assert rows(90, 64, 4097) == 2


@pytest.mark.parametrize("path", sorted(tuning.FOLDER.glob("*.toml")), ids=lambda path: path.name)
def test_each_rule_gives_all_of_its_operations_sizes(path):
    for operation, rules in tomllib.loads(path.read_text()).items():
        names = tuning._read("default")[operation][0]["use"].keys()
        assert all(rule["use"].keys() == names for rule in rules)
