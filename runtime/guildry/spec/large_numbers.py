"""Carries integers such as 64-bit ids through JSONata, whose numbers are doubles and would round them."""

import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import msgspec

_INEXACT = range(2**53, 10**308)
_LONG_NUMBER = re.compile(rb"\d{16,}")
_WITH_EXPONENT = re.compile(rb"\d(?:\.\d{1,16})?e\+\d{2,3}")
_IN_A_FRACTION = re.compile(r"\.\d*$")
_NUMERALS = re.compile(r"\d[\d.e+]{4,}")
_MOST_DIGITS = 21  # that `$string` writes without an exponent
_to_json = msgspec.json.Encoder(enc_hook=str).encode


def keeping_large_integers(evaluate: Callable[[Any], Any], data: Any) -> Any:
    """Each one is replaced by a double of its own, nearby and in the same order, and put back afterwards."""
    if not _LONG_NUMBER.search(written := _to_json(data)):
        return evaluate(data)
    large: set[int] = set()
    _mapped(data, lambda each: large.add(abs(each)) if type(each) is int and abs(each) in _INEXACT else None)
    if not large:
        return evaluate(data)
    doubles = _doubles_for(large, _Numerals(written))
    texts = {_text_of(double): str(number) for number, double in doubles.items()}
    doubles |= {-number: -double for number, double in doubles.items()}
    integers = {double: number for number, double in doubles.items()}
    lengths = sorted(set(map(len, texts)), reverse=True)

    def rewritten(found: re.Match[str]) -> str:
        """`&` may have put other digits right beside a number."""
        numerals, at, parts = found[0], 0, []
        while at < len(numerals):
            starts = (numerals[at : at + length] for length in lengths)
            part = next((each for each in starts if each in texts), numerals[at])
            if part[1:2] == "e" and _IN_A_FRACTION.search(numerals, 0, at):  # as 5e+21 is in 7.5e+21
                part = numerals[at]
            parts.append(texts.get(part, part))
            at += len(part)
        return "".join(parts)

    def restored(value: Any) -> Any:
        if isinstance(value, str):
            return _NUMERALS.sub(rewritten, value)
        return integers.get(value, value) if type(value) in (int, float) else value

    stand_in = _mapped(data, lambda each: doubles.get(each, each) if type(each) is int else each)
    return _mapped(evaluate(stand_in), restored)


class _Numerals:
    """All that reads like a large number in some JSON, also within a longer run of digits."""

    def __init__(self, written: bytes) -> None:
        runs = [each.decode() for each in _LONG_NUMBER.findall(written)]
        self._parts = {part for run in runs if len(run) <= _MOST_DIGITS for part in _long_parts(run)}
        self._parts.update(each.decode() for each in _WITH_EXPONENT.findall(written))
        self._too_long_to_split = " ".join(run for run in runs if len(run) > _MOST_DIGITS)

    def __contains__(self, text: str) -> bool:
        return text in self._parts or (text.isdigit() and text in self._too_long_to_split)


def _long_parts(digits: str) -> Iterator[str]:
    for length in range(16, _MOST_DIGITS + 1):
        yield from (digits[at : at + length] for at in range(len(digits) - length + 1))


def _doubles_for(numbers: set[int], taken: _Numerals) -> dict[int, float]:
    doubles, double = {}, -math.inf
    for number in sorted(numbers):
        double = max(float(number), math.nextafter(double, math.inf))
        while _is_ambiguous(_text_of(double), number, taken):
            double = math.nextafter(double, math.inf)
        doubles[number] = double
    return doubles


def _is_ambiguous(text: str, number: int, taken: _Numerals) -> bool:
    """If it reads like other digits in the data or, needlessly, like the end of a fraction."""
    return (text in taken and text != str(number)) or (text[1] == "e" and Decimal(text) != number)


def _text_of(double: float) -> str:
    """As `$string` writes it."""
    return repr(double) if double >= 1e21 else f"{Decimal(repr(double)):.0f}"


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {change(key) or key: _mapped(each, change) for key, each in value.items()}
    return [_mapped(each, change) for each in value] if isinstance(value, list | tuple) else change(value)
