"""Strategies for damaged input."""

from hypothesis import strategies as st

ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.sampled_from([127, 128, 2**31, 2**64, 10**400])
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=10,
)


@st.composite
def damaged_bytes(draw, data, within=None):
    """With a few stretches replaced, put in or cut out."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, within or len(data)))
        new = draw(st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"\xff\xff\xff\x7f"]))
        data[at : at + draw(st.sampled_from([len(new), len(new), 0, 9]))] = new
    return bytes(data)


@st.composite
def damaged_json(draw, value):
    """With one part replaced or left out."""
    if not value or not isinstance(value, dict | list) or not draw(st.integers(0, 7)):
        return draw(ANY_JSON)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if draw(st.integers(0, 7)):
        copy[key] = draw(damaged_json(copy[key]))
    else:
        del copy[key]
    return copy
