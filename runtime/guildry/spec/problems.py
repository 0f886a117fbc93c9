"""What is wrong with a spec, said as a field, a problem and a remedy."""

import difflib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from guildry.spec.base import FieldError

FieldPath = tuple[str | int, ...]


class ManifestError(Exception):
    """Its text has a line for each error: `file:line: field: problem. remedy`."""


@dataclass(frozen=True)
class Problem:
    path: FieldPath
    text: str
    warning: bool = False
    line_in_value: int | None = None

    def __str__(self) -> str:
        return f"{field_name(self.path)}: {self.text}" if self.path else self.text


def field_name(path: FieldPath) -> str:
    steps = (f".{s}" if re.fullmatch(r"[^\W\d][\w-]*", str(s)) else f"[{json.dumps(s)}]" for s in path)
    return "".join(steps).removeprefix(".")


def closest(word: str, known: Iterable[str]) -> str | None:
    by_letters = {_letters(each): each for each in known}
    found = difflib.get_close_matches(_letters(word), by_letters, n=1, cutoff=0.7)
    return by_letters[found[0]] if found else None


def _letters(word: str) -> str:
    return re.sub(r"[-_ ]", "", word).lower()


def explain(error: ValidationError, data: Any) -> list[Problem]:
    """pydantic's errors for `data`, without their input values, which may be secret."""
    problems = []
    for detail in error.errors(include_url=False):
        path = _path_in(data, detail["loc"])
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, FieldError):
            problems.append(Problem((*path, *cause.path), str(cause), line_in_value=cause.line))
        elif detail["type"] == "missing":
            problems.append(Problem((*path, detail["loc"][-1]), "is missing. Add it"))
        elif detail["type"] == "extra_forbidden":
            problems.append(Problem(path, "unknown field. Correct its spelling, or remove it"))
        elif cause is not None:
            problems.append(Problem(path, str(cause)))
        else:
            text = re.sub(r"^(Input|String|List|Value|Dictionary) ", "", detail["msg"])
            problems.append(Problem(path, f"{text}. Change the value"))
    return _most_specific(problems)


def _path_in(data: Any, location: FieldPath) -> FieldPath:
    """Drops the steps that name a union's branch instead of a field."""
    path = []
    for step in location:
        in_list = isinstance(data, list) and isinstance(step, int) and step < len(data)
        if in_list or (isinstance(data, dict) and step in data):
            data = data[step]
            path.append(step)
    return tuple(path)


def _most_specific(problems: list[Problem]) -> list[Problem]:
    """Every branch of a union complains. The one that got furthest is the one that was meant."""
    parents = {problem.path[:end] for problem in problems for end in range(len(problem.path))}
    by_path: dict[FieldPath, Problem] = {}
    for problem in sorted(problems, key=lambda problem: problem.text.startswith("should be a valid")):
        if problem.path not in parents:
            by_path.setdefault(problem.path, problem)
    return list(by_path.values())
