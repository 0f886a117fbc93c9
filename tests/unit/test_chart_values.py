import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from hack import chart_values

SCHEMA = json.loads((chart_values.CHART / "values.schema.json").read_text())


def test_the_schema_and_the_page_are_current():
    for path, content in chart_values.generated().items():
        assert path.read_text() == content, f"{path} is stale: run `make generate`"


def test_the_defaults_are_valid():
    jsonschema.validate(YAML(typ="safe").load(chart_values.CHART / "values.yaml"), SCHEMA)


@pytest.mark.parametrize(
    "values",
    [
        {"namespace": ["misspelled"]},
        {"namespaces": ["Not A Name"]},
        {"operator": {"replicas": 0}},
        {"nats": {"url": "nats://user:secret@host:4222"}},
        {"nats": {"syncInterval": "sometimes"}},
        {"nats": {"storage": {"size": "ten"}}},
    ],
)
def test_bad_values_are_refused(values):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values, SCHEMA)


def test_a_value_needs_a_description():
    with pytest.raises(ValueError, match=r"group\.bare needs a comment"):
        list(chart_values.values("group:\n  # Described.\n  fine: 1\n  bare: 2\n"))
