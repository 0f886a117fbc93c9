"""Checks that scripts and templates compile. Nothing here runs them."""

import ast
import re
import symtable
import warnings

from guildry.spec.base import FieldError

MAX_CODE_BYTES = 900_000


def check_python(source: str) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, "<manifest>", "exec", dont_inherit=True)
    except SyntaxError as error:
        problem = f"line {error.lineno} of the code doesn't compile: {error.msg}. Correct the Python"
        if "\n" not in source.strip():
            problem += ", and write it as a `|` block, which keeps its lines"
        raise FieldError(problem, line=error.lineno) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise FieldError(f"the code doesn't compile: {error or 'too deeply nested'}. Simplify it") from None
    return source


def check_script(source: str) -> str:
    check_python(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = symtable.symtable(source, "<manifest>", "exec").get_identifiers()
        statements = ast.parse(source).body
    if "handle" not in names and "import *" not in source:
        raise FieldError("the script has no function named handle. Define `def handle(payload):`")
    for last in reversed(statements):
        if isinstance(last, ast.FunctionDef | ast.AsyncFunctionDef) and last.name == "handle":
            if not last.decorator_list:
                _check_parameters(last.args, last.lineno)
            break
        if any(isinstance(node, ast.Name) and node.id == "handle" for node in ast.walk(last)):
            break  # it may be wrapped here, so only the worker can tell
    return source


def _check_parameters(given: ast.arguments, line: int) -> None:
    remedy = "Give it the payload first, then any of event, state and ctx"
    positional = [*given.posonlyargs, *given.args]
    if not positional and given.vararg is None:
        raise FieldError(f"`handle` takes no payload. {remedy}", line=line)
    required = positional[1 : len(positional) - len(given.defaults)]
    required += [
        each for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default
    ]
    for each in required:
        if each.arg not in ("event", "state", "ctx"):
            raise FieldError(f"`handle` can't be given {each.arg!r}. {remedy}", line=line)


def check_template(source: str) -> str:
    import jinja2
    from jinja2 import nodes

    environment = jinja2.Environment()
    try:
        tree = environment.parse(source)  # compiling would evaluate the constant expressions
    except jinja2.TemplateSyntaxError as error:
        cause = (error.message or "").rstrip(".")
        problem = f"line {error.lineno} of the template doesn't compile: {cause}. Correct the Jinja2"
        raise FieldError(problem, line=error.lineno) from None
    except RecursionError:
        raise FieldError("the template is too deeply nested. Simplify it") from None
    for kind, known in ((nodes.Filter, environment.filters), (nodes.Test, environment.tests)):
        for use in tree.find_all(kind):
            assert isinstance(use, nodes.Filter | nodes.Test)
            if use.name not in known:
                what = kind.__name__.lower()
                raise FieldError(f"there is no {what} {use.name!r}. Use one of Jinja2's", line=use.lineno)
    return source


def check_code(files: dict[str, str]) -> dict[str, str]:
    for path, source in files.items():
        parts = path.split("/")
        if not all(re.fullmatch(r"[A-Za-z0-9_.-]+", part) and not _is_dots(part) for part in parts):
            raise FieldError(f"{path!r} is not a plain relative path. Write it like tools/search.py", path)
        if any("/".join(parts[:end]) in files for end in range(1, len(parts))):
            raise FieldError(f"a folder of {path!r} is also a file. Rename one of them", path)
        if path.endswith(".py"):
            try:
                check_python(source)
            except FieldError as error:
                raise FieldError(str(error), path, line=error.line) from None
    if sum(len(source.encode()) for source in files.values()) > MAX_CODE_BYTES:
        raise FieldError("the code is too large for a ConfigMap. Put it in an image with `guildry build`")
    return files


def _is_dots(part: str) -> bool:
    return part == "." or part.startswith("..")
