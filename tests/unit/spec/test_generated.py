import pytest

from guildry.spec.crds import agent_crd, guild_crd
from hack.generate import generated_files


def test_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text("utf-8") != text]
    assert not stale, "run `make generate`"


def fields(schema, path=""):
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}", field
        inner = field.get("items") or field.get("additionalProperties") or field
        yield from fields(inner, f"{path}.{name}")


@pytest.mark.parametrize("crd", [guild_crd, agent_crd])
def test_every_field_is_described_and_structural_and_has_no_default(crd):
    schema = crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    for path, field in fields(schema):
        assert field.get("description") or path.startswith(".metadata"), path
        assert {"type", "x-kubernetes-preserve-unknown-fields", "x-kubernetes-int-or-string"} & {*field}, path
        assert not (field.get("nullable") and "enum" in field), path
        assert not {"default", "$ref", "anyOf"} & {*field}, path
