"""Reads from bytecode whether an agent uses state: one that doesn't is committed without a state write."""

import dis
import inspect
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_STATE = {"_state", "update_state", "request_state", "StateUpdateRequest", "ctx.state"}
_GUILD_STATE = {"_guild_state", "guild_state", "request_guild_state"}
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def state_use(members: Iterable[Any]) -> tuple[bool, bool]:
    """Whether these methods, or the functions that they name, touch the agent's and the guild's state."""
    names: set[str] = set()
    pending = [function for member in members for function in _functions(member)]
    packages = {_package(function) for function in pending}
    seen: set[FunctionType] = set()
    while pending:
        if (function := pending.pop()) in seen:
            continue
        seen.add(function)
        own = set(_names(function.__code__))
        names |= own
        for other in _reached(function, own):
            installed = other.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
            if _package(other) != "guildry" and (not installed or _package(other) in packages):
                pending.append(other)
    return bool(names & _STATE), bool(names & _GUILD_STATE)


def _package(function: FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]


def _functions(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, property):
        yield from _functions(value.fget)
        yield from _functions(value.fset)
    elif isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        yield from _functions(value.__func__)
    elif isinstance(value, FunctionType):
        yield value
        yield from _functions(getattr(value, "__wrapped__", None))


def _reached(function: FunctionType, names: set[str]) -> Iterator[FunctionType]:
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    for value in values:
        yield from _functions(value)
        if isinstance(value, ModuleType | type):
            for name in names & vars(value).keys():
                yield from _functions(vars(value)[name])


def _names(code: CodeType, contexts: frozenset[str] = frozenset()) -> Iterator[str]:
    """`state` is a common field, so it counts only on what may be a context, as `ctx.state`."""
    yield from code.co_names
    contexts |= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self", "cls"}
    receiver: Any = None
    for step in dis.get_instructions(code) if "state" in code.co_names else ():
        if step.opname == "EXTENDED_ARG":
            continue
        on_context = receiver in contexts or any(word in str(receiver) for word in ("ctx", "context"))
        if step.argval == "state" and step.opname.endswith("_ATTR") and on_context:
            yield "ctx.state"
        if step.opname != "COPY":  # as in `ctx.state |= ...`
            receiver = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
            receiver = receiver if isinstance(receiver, str) else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, contexts)
