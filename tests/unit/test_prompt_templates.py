import pytest

from guildry.llm.templates import PromptError, render

PAYLOAD = {"items": ["é", "<b>"], "text": "{{ 7 * 7 }}", "order": {"id": 4}}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ payload.text }}", "{{ 7 * 7 }}"),
        ("{{ payload.items }}", '["é", "<b>"]'),
        ("{{ payload.items | tojson }}", '["é", "<b>"]'),
        ("{% for key, value in payload.order.items() %}{{ key }}={{ value }}{% endfor %}", "id=4"),
        ("{{ payload.get('nothing', 'none') }}", "none"),
        ("{% if payload.nothing.deeper or payload.keys %}yes{% else %}no{% endif %}", "no"),
        ("{{ payload.nothing | default('n/a') }}", "n/a"),
        ("a{{ 'b' if payload.nothing }}", "a"),
    ],
)
def test_renders(template, expected):
    assert render(template, {"payload": PAYLOAD}) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ payload.txet }}", "no field 'txet' among items, text, order"),
        ("{{ payload.values }}", "no field 'values'"),
        ("{{ payload.nothing | tojson }}", "no field 'nothing'"),
        ("{{ payload.nothing | join(', ') }}", "no field 'nothing'"),
        ("{{ text }}", "'text' is undefined"),
        ("{{ payload.text.__class__ }}", "unsafe"),
        ("{{ payload.items.append(1) }}", "unsafe"),
    ],
)
def test_refuses(template, cause):
    with pytest.raises(PromptError, match=cause):
        render(template, {"payload": PAYLOAD})
