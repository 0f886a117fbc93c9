"""Lists what users' programs may depend on. Run it to add what is new to the committed list."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from ruamel.yaml import YAML

from guildry.spec.crds import agent_crd, guild_crd
from hack.cli_reference import commands, flags_of

ROOT = Path(__file__).parent.parent
PROMISED = ROOT / "tests/integration/compatibility/surface.txt"
PUBLIC_MODULES = ("guildry", "guildry.modules", "guildry.testing")


def surface() -> set[str]:
    found = {
        *_python(),
        *_routes(),
        *_keys("chart ", YAML(typ="safe").load(ROOT / "helm/guildry/values.yaml")),
    }
    for path, _, parameters in commands():
        found |= {
            f"command {path}",
            *(f"command {path} {flag}" for each in parameters for flag in flags_of(each)),
        }
    for crd in (guild_crd(), agent_crd()):
        for version in crd["spec"]["versions"]:
            prefix = f"field {version['name']} {crd['spec']['names']['kind']}"
            found.update(_fields(prefix, version["schema"]["openAPIV3Schema"]))
    return found


def _python() -> Iterator[str]:
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield from _with_parameters(path, value)
            for base in value.__mro__ if inspect.isclass(value) else ():
                if base.__module__.startswith("guildry"):
                    for member, attribute in vars(base).items():
                        is_code = inspect.isfunction(attribute) or isinstance(
                            attribute, property | classmethod | staticmethod
                        )
                        if (is_code or member.isupper()) and not member.startswith(("_", "model_post_init")):
                            yield from _with_parameters(f"{path}.{member}", getattr(value, member))


def _with_parameters(path: str, value: Any) -> Iterator[str]:
    yield path
    function = value.__init__ if inspect.isclass(value) else value
    if inspect.isroutine(function) and getattr(function, "__module__", "").startswith("guildry"):
        for name, parameter in inspect.signature(function).parameters.items():
            if (
                name != "self"
                and name[0] != "_"
                and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            ):
                yield f"{path}({name})"


def _routes() -> Iterator[str]:
    for file in (ROOT / "runtime/guildry/gateway").glob("*.py"):
        router = getattr(importlib.import_module(f"guildry.gateway.{file.stem}"), "router", None)
        for route in router.routes if isinstance(router, APIRouter) else ():
            yield from (f"route {method} {route.path}" for method in route.methods)


def _fields(path: str, schema: dict[str, Any]) -> Iterator[str]:
    for name, child in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(f"{path}.{name}", child)
    for within in ("items", "additionalProperties"):
        if isinstance(schema.get(within), dict):
            yield from _fields(f"{path}[]", schema[within])


def _keys(prefix: str, values: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys(f"{prefix}{name}.", value)


def promised() -> set[str]:
    return set(PROMISED.read_text().splitlines()) if PROMISED.exists() else set()


if __name__ == "__main__":
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())))
