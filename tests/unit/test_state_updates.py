import copy

import pytest

from guildry.core.updates import StateUpdate, StateUpdateError, StateUpdateFormat, apply_update

STATE = {"n": 1, "deep": {"a": 1, "b": 2}, "list": [{"done": False}]}


@pytest.mark.parametrize(
    ("format", "update", "expected"),
    [
        ("MERGE_DICT", {"deep": {"a": None}}, {**STATE, "deep": {"a": None, "b": 2}}),
        ("json-merge-patch", {"deep": {"a": None}}, {**STATE, "deep": {"b": 2}}),
        ("REPLACE_DICT", {"only": 1}, {"only": 1}),
        ("JMESPATH_UPDATE", "{n: sum([n, deep.b])}", {**STATE, "n": 3}),
        (
            "JMESPATH_UPDATE",
            {"list[0].done": True, "x.y": 1},
            {**STATE, "list": [{"done": True}], "x": {"y": 1}},
        ),
        (
            "json-patch",
            [{"op": "add", "path": "/list/-", "value": 2}],
            {**STATE, "list": [{"done": False}, 2]},
        ),
    ],
)
def test_each_format_changes_a_copy(format, update, expected):
    state = copy.deepcopy(STATE)
    assert apply_update(state, StateUpdate(StateUpdateFormat(format), update)) == expected
    assert state == STATE


@pytest.mark.parametrize(
    ("format", "update", "cause"),
    [
        ("MERGE_DICT", [1], "must be an object"),
        ("JMESPATH_UPDATE", {"list[*].done": True}, "doesn't name one place"),
        ("JMESPATH_UPDATE", {"list[3]": True}, "item 3"),
        ("JMESPATH_UPDATE", "{", "can't be applied"),
        ("json-patch", [{"op": "remove", "path": "/absent"}], "can't be applied"),
    ],
)
def test_an_update_that_does_not_fit_says_why(format, update, cause):
    with pytest.raises(StateUpdateError, match=cause):
        apply_update(STATE, StateUpdate(StateUpdateFormat(format), update))
