"""Writes YAML that kubectl and Guildry both read back unchanged."""

import io
import re
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

_NOT_TEXT = re.compile(
    r"y|n|yes|no|on|off|true|false|null|~|=|<<|[-+.]?\.?\d.*|[-+]?\.(inf|nan)|[-+]_.*", re.IGNORECASE
)


def to_yaml(documents: Iterable[Any]) -> str:
    yaml = YAML(pure=True)
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    out = io.StringIO()
    yaml.dump_all([_styled(document) for document in documents], out)
    return out.getvalue()


def _styled(value: Any) -> Any:
    """Also copies, so that nothing is written as an alias."""
    if isinstance(value, dict):
        return {_styled(key): _styled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_styled(item) for item in value]
    if not isinstance(value, str):
        return value
    printable = value.replace("\n", "").replace("\t", "").isprintable()
    if "\n" in value and printable and not value[0].isspace() and not value.endswith("\n\n"):
        return LiteralScalarString(value)
    if "\n" in value or not printable or _NOT_TEXT.fullmatch(value):
        return DoubleQuotedScalarString(value)
    return value
