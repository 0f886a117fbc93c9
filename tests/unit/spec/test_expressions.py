import operator
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guildry.core.message import CLIENT, Message
from guildry.core.state_keys import StateKeyError, state_key_of
from guildry.spec.expressions import evaluate

ID = 1234567890123456789
NEIGHBOURS = st.integers(-600, 600).map(lambda offset: ID + offset)


@given(
    st.lists(
        NEIGHBOURS | NEIGHBOURS.map(operator.neg) | st.integers(-(2**80), 2**80), min_size=2, max_size=30
    )
)
def test_integers_of_any_size_keep_their_value_their_text_and_their_order(ids):
    data = {"ids": ids, "texts": [str(each) for each in ids]}
    expression = """{
        "same": $map(ids, function($id) {{"id": $id, "text": "n" & $id}}),
        "texts": texts, "sorted": $sort(ids), "equal": ids[0] = ids[1]
    }"""
    assert evaluate(expression, data) == {
        "same": [{"id": each, "text": f"n{each}"} for each in ids],
        "texts": data["texts"],
        "sorted": sorted(ids),
        "equal": ids[0] == ids[1],
    }


def test_an_integer_past_any_double_does_no_harm_where_it_is_not_used():
    assert evaluate("$string(x)", {"x": 10**22 + 1, "y": 10**400}) == str(10**22 + 1)


@pytest.mark.parametrize(
    ("expression", "data", "expected"),
    [
        ("$string(a * 1.5)", {"a": 5 * 10**21}, "7.5e+21"),
        ("note", {"a": 10**21, "note": "2.1e+21 or 1e+21"}, "2.1e+21 or 1e+21"),
        ("a & ' ' & b", {"a": -(10**18 + 1), "b": 10**18 + 2}, f"-{10**18 + 1} {10**18 + 2}"),
        ("tenant & '.' & id", {"tenant": 7, "id": 2**127 + 1}, f"7.{2**127 + 1}"),
        ("'v1.' & id", {"id": 10**21 + 1}, f"v1.{10**21 + 1}"),
        ("note", {"a": 10**18 + 1, "note": f"77{10**18}77"}, f"77{10**18}77"),
    ],
)
def test_a_large_integer_is_not_taken_for_another_number(expression, data, expected):
    assert evaluate(expression, data) == expected


def test_a_long_run_of_digits_beside_an_id_takes_little_memory():
    data = {"id": ID, "digits": "".join(random.Random(1).choices("0123456789", k=100_000))}
    evaluate("id", {"id": 1})  # imports and compiles
    tracemalloc.start()
    try:
        assert evaluate("id", data) == ID
        assert tracemalloc.get_traced_memory()[1] < 20 * len(data["digits"])
    finally:
        tracemalloc.stop()


def key_of(expression, **payload):
    return state_key_of(expression, Message(sender=CLIENT, topics="t", payload=payload))


@pytest.mark.parametrize(
    ("expression", "key"),
    [
        ("payload.user", f"{ID}"),
        ("payload.org & ':' & payload.user", f"o:{ID}"),
        ("payload.org & 1 & payload.user & 2", f"o1{ID}2"),
        ("payload.user & payload.user", f"{ID}{ID}"),
        ("[payload.org, payload.user]", f'["o",{ID}]'),
        ("payload.team ? payload.team : payload.org & '!'", "o!"),
    ],
)
def test_a_state_key_is_exact(expression, key):
    assert key_of(expression, org="o", user=ID) == key


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("[payload.team]", "yields nothing"),
        ("[payload.org, payload.user]", "needs payload.user"),
        ("payload.org & ':' & payload.user", "needs payload.user"),
        ("org", "Did you mean payload.org"),
    ],
)
def test_a_state_key_that_lacks_a_part_is_never_shared(expression, cause):
    with pytest.raises(StateKeyError, match=cause):
        key_of(expression, org="o")
