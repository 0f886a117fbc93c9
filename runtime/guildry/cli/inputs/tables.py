"""CSV as spreadsheets and people save it. Every cell is text: nothing turns 007 into 7."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from guildry.cli.inputs.records import BadInput, Input, UnreadableFile, encoding_problem
from guildry.core.codec import MAX_VALUE_BYTES

DELIMITERS = ",;\t|"

_SAMPLE_LINES = 100
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_QUOTED = re.compile(r'"[^"]*"')
_COMMENT = re.compile(r"#(?![\d,;\t|])")  # neither #12 nor a column that is named #
_SAY_WHICH = "Put a line such as `sep=;` at the top to name the delimiter."


class _Row(NamedTuple):
    line: int
    cells: list[str]
    text: str  # its first line, as written
    delimiter: str

    @property
    def is_spaced(self) -> bool:
        """As in prose, and in tables that are typed by hand."""
        return f"{self.delimiter} " in _QUOTED.sub("_", self.text)

    @property
    def may_be_comment(self) -> bool:
        return _COMMENT.match(self.text) is not None

    @property
    def width(self) -> int:
        """Up to the last cell that holds something."""
        return next(
            (len(self.cells) - back for back, cell in enumerate(reversed(self.cells)) if cell.strip()), 0
        )


def read_table(lines: Iterable[str], note: Callable[[int, str], None]) -> Iterator[Input | BadInput]:
    csv.field_size_limit(MAX_VALUE_BYTES)
    numbered = enumerate(lines, 1)
    sample = list(itertools.islice(numbered, _SAMPLE_LINES))
    declared = _DECLARED.fullmatch(sample[0][1]) if sample else None
    if declared:
        del sample[0]
    delimiter = declared[1] if declared else _find_delimiter(sample)
    rows = _readable_rows(sample, delimiter, spaced=True)
    if (header := _find_header(rows)) is None:
        if any(text.strip(f"{delimiter} \r\n") for _, text in sample):
            raise UnreadableFile(1, "there is no header row that names the columns")
        return
    names = _column_names(header)
    _explain_header(header, [row for row in rows if row.width], bool(declared), note)
    rest = itertools.dropwhile(lambda each: each[0] < header.line, itertools.chain(sample, numbered))
    heading = [cell.strip() for cell in header.cells]
    for row in itertools.islice(_rows(rest, delimiter, header.is_spaced), 1, None):
        if isinstance(row, BadInput):
            yield row
        elif [cell.strip("\ufeff ") for cell in row.cells] == heading:
            note(row.line, "skipped, as it repeats the header")
        elif row.may_be_comment and len(names) > 1 and not _is_shaped_like(header, row):
            note(row.line, "skipped as a comment")
        elif row.width:
            yield _to_input(row, names, header)


def _explain_header(header: _Row, rows: list[_Row], declared: bool, note: Callable[[int, str], None]) -> None:
    """A choice that could be wrong is never silent."""
    names = ", ".join(_column_names(header))
    above = [row for row in rows if row.line < header.line]
    below = [row for row in rows if row.line > header.line]
    titles = [row for row in above if not row.may_be_comment]
    one_column = titles and titles[-1].line == header.line - 1 and all(len(row.cells) == 1 for row in titles)
    if one_column and header.is_spaced and not declared:
        raise UnreadableFile(
            titles[0].line,
            f"this is a title, or the header of one column whose cells hold {header.delimiter!r}. "
            "Delete it if it is a title, and otherwise put the cells in double quotes.",
        )
    if above:
        what = "title" if titles else "comment"
        note(above[0].line, f"skipped as a {what}; line {header.line} names the columns: {names}")
    elif below and any(map(_are_numbered_alike, header.cells, below[0].cells)):
        note(header.line, f"read as the names of the columns: {names}. If it is data, add a header.")
    elif len(below) > 1:
        stands_apart = below[0].line - header.line > below[1].line - below[0].line
        is_prose = (header.is_spaced and not below[0].is_spaced) or (header.width == 1 and " " in names)
        if stands_apart or header.may_be_comment or is_prose:
            note(header.line, f"read as the names of the columns: {names}. If it is a title, delete it.")


def _are_numbered_alike(one: str, other: str) -> bool:
    """As T-1 and T-2 are. A bare number may name a column, as a year does."""
    masked = re.sub(r"\d+", "0", one.strip())
    return "0" in masked and not _NUMBER.fullmatch(masked) and masked == re.sub(r"\d+", "0", other.strip())


def _is_shaped_like(header: _Row, row: _Row) -> bool:
    return row.width <= header.width <= len(row.cells) and (header.is_spaced or not row.is_spaced)


def _to_input(row: _Row, names: list[str], header: _Row) -> Input | BadInput:
    if problem := encoding_problem("".join(row.cells)):
        return BadInput(row.line, problem)
    if row.width <= len(names) <= len(row.cells):
        return Input(row.line, dict(zip(names, row.cells, strict=False)))
    if len(row.cells) < len(names):
        count, remedy = len(row.cells), "Add the missing cells."
    elif len(row.cells) <= len(header.cells):
        count, remedy = row.width, f"Name column {row.width} there, or delete that line if it is a title."
    else:
        quote = f"Put double quotes around a cell that holds {row.delimiter!r}"
        count, remedy = row.width, f"{quote}, or delete line {header.line} if it is a title."
    cells = "1 cell" if count == 1 else f"{count} cells"
    return BadInput(row.line, f"{cells}, but the header on line {header.line} has {len(names)}. {remedy}")


def _rows(lines: Iterable[tuple[int, str]], delimiter: str, spaced: bool) -> Iterator[_Row | BadInput]:
    source = iter(lines)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                yield _Row(taken[0][0], cells, taken[0][1], delimiter)
                taken.clear()
            return
        except csv.Error:
            # A stray quote swallows the lines after it, so those are read again.
            yield BadInput(taken[0][0], 'a quoted cell is not closed properly. Inside one, write " as "".')
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _readable_rows(sample: list[tuple[int, str]], delimiter: str, spaced: bool) -> list[_Row]:
    return [row for row in _rows(sample, delimiter, spaced) if isinstance(row, _Row)]


def _find_delimiter(sample: list[tuple[int, str]]) -> str:
    """The one that gives the most rows the same number of cells as a header that it splits."""

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [row for row in _readable_rows(sample, delimiter, spaced=True) if row.width]
        header = _find_header(rows)
        if header is None or header.width < 2:
            return 0, 0
        return sum(row.width <= header.width <= len(row.cells) for row in rows), -header.line

    fits = {delimiter: fit(delimiter) for delimiter in DELIMITERS}
    best = max(fits.values())
    first, *others = [delimiter for delimiter in DELIMITERS if fits[delimiter] == best]
    if others and best[0]:
        raise UnreadableFile(
            -best[1], f"both {first!r} and {others[0]!r} could separate the columns. {_SAY_WHICH}"
        )
    return first


def _below_comments(rows: list[_Row]) -> list[_Row]:
    """The last comment may be the header, as NumPy writes it, unless it is prose and the table is not."""
    count = len(list(itertools.takewhile(lambda row: row.may_be_comment, rows)))
    if not 0 < count < len(rows):
        return rows
    last, below = rows[count - 1 : count + 1]
    is_header = last.width == len(below.cells) and (below.is_spaced or not last.is_spaced)
    return rows[count - is_header :]


def _find_header(rows: list[_Row]) -> _Row | None:
    filled = _below_comments([row for row in rows if row.width])
    if not filled:
        return None
    narrow = list(itertools.takewhile(lambda row: row.width == 1, filled))
    body = filled[len(narrow) :]
    if sum(len(row.cells) > 1 for row in body) * 2 <= len(body) or len(body) < 2:
        return filled[0]  # one column
    usual = Counter(row.width for row in body).most_common(1)[0][0]
    # Notes such as "Exported,2025-01-31" are no header if they are comments, or a blank row follows them.
    wide = next(row for row in body if row.width >= usual)
    notes = [row for row in body if row.line < wide.line]
    set_apart = wide.line > 1 and all(row.line != wide.line - 1 for row in filled) and len(body) > 2
    if set_apart and not any(_NUMBER.fullmatch(cell.strip()) for cell in wide.cells):
        return wide
    return wide if all(row.cells[0].startswith("#") for row in notes) else body[0]


def _column_names(header: _Row) -> list[str]:
    if problem := encoding_problem("".join(header.cells)):
        raise UnreadableFile(header.line, problem)
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(header.cells[: header.width], 1)]
    if _NUMBER.fullmatch(names[0]):
        raise UnreadableFile(
            header.line, f"the first row must name the columns, but it begins with {names[0]}"
        )
    for name, count in Counter(names).items():
        if count > 1:
            raise UnreadableFile(header.line, f"{count} columns are named {name!r}. Give each its own name.")
    return names
