import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm import CheckpointError
from jaxllm.weights.formats import plain_pickle
from jaxllm.weights.formats.torch_file import list_tensors
from tests.support.engines import REFERENCES
from tests.support.limits import at_most
from tests.support.mutations import damaged_bytes

ZIP, LEGACY = ((REFERENCES / name).read_bytes() for name in ("zip.bin", "legacy.bin"))
with zipfile.ZipFile(REFERENCES / "zip.bin") as _archive:
    [PICKLE] = (_archive.read(name) for name in _archive.namelist() if name.endswith("data.pkl"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "pytorch_model.bin"


def write_zip(path, pickled):
    with zipfile.ZipFile(REFERENCES / "zip.bin") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith("data.pkl") else old.read(name))


def assert_refused_or_readable(path):
    with at_most(lines=100_000, megabytes=8):
        try:
            tensors = list_tensors(path)
        except CheckpointError as error:
            assert str(error).startswith(str(path)) and not str(error).endswith(": ")
            return
    for tensor in tensors.values():
        assert tensor.offset + tensor.span <= path.stat().st_size
        assert tensor.read().shape == tensor.shape


@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # pickletools, of a damaged name
@settings(max_examples=150)
@given(damaged_bytes(ZIP) | damaged_bytes(LEGACY, within=len(PICKLE) + 400))
def test_damaged_files(path, data):
    path.write_bytes(data)
    assert_refused_or_readable(path)


@settings(max_examples=150)
@given(damaged_bytes(PICKLE))
def test_damaged_pickles_in_a_sound_archive(path, pickled):
    write_zip(path, pickled)
    assert_refused_or_readable(path)


OPCODES = [op.code.encode("latin-1") for op in pickletools.opcodes if op.arg is None]
OPCODES += [b"K\x01", b"q\x00", b"h\x00", b"X\x01\0\0\0a", b"ccollections\nOrderedDict\n"]
OPCODES += [b"ctorch._utils\n_rebuild_tensor_v2\n", b"ctorch\nFloatStorage\n"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(OPCODES), max_size=12))
def test_any_opcodes(path, opcodes):
    write_zip(path, b"".join([b"\x80\x02}(K\x01K\x01", *opcodes, b"."]))
    assert_refused_or_readable(path)


@pytest.mark.parametrize(
    ("pickled", "named"),
    [
        (b"Nr\xff\xff\xff\x0f.", "NoneType"),  # Python would make a memo that long
        (b"\x8d" + struct.pack("<Q", 2**33) + b"a.", "truncated"),
        (b"}N" + b"q\x00h\x00\x86" * 64 + b"Ns.", "key"),  # whose hash takes 2**64 steps
        (b"}N" + b"\x85" * 2000 + b"Ns.", "key"),
        (b"N" * 2**22 + b".", "4 MiB"),
    ],
    ids=["memo", "length", "doubling", "depth", "size"],
)
def test_pickles_that_would_exhaust_python(path, pickled, named):
    write_zip(path, pickled)
    with at_most(lines=100_000, megabytes=16), pytest.raises(CheckpointError, match=named):
        list_tensors(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"K\x18K\x10\x86", b"K\x18\x85"), (b"K\x18K\x10\x86", b"(" + b"K\x01" * 70 + b"t")],
)
def test_a_shape_must_suit_its_strides(path, old, new):
    assert old in PICKLE
    write_zip(path, PICKLE.replace(old, new))
    with pytest.raises(CheckpointError, match="invalid layout"):
        list_tensors(path)


KEYS = st.text(max_size=3) | st.integers()
PLAIN = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | KEYS,
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.lists(inner, max_size=5).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=10,
)


@given(PLAIN, st.integers(2, pickle.HIGHEST_PROTOCOL))
def test_plain_data_reads_as_python_reads_it(value, protocol):
    pickled = pickle.dumps([value, value], protocol)
    assert plain_pickle.load(pickled + b"more", {}, str) == ([value, value], len(pickled))
