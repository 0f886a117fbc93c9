"""The stored form of a page of the archive."""

import re
import zlib
from typing import Self

import msgspec
from msgspec import Raw, Struct

from guildry.core.codec import UnreadableRecord, to_json
from guildry.durable.store import DIGEST


class Packed(Struct, array_like=True):
    kind: str
    name: str
    revision: int
    at: float
    body: str


Runs = dict[str, Raw]  # a list of Packed for each, decoded only when it is wanted

_DIGEST = re.compile(DIGEST.encode())

decode_packed = msgspec.json.Decoder(list[Packed]).decode
_decode_runs = msgspec.json.Decoder(Runs).decode


class Page(Struct, omit_defaults=True):
    """Runs' records are much alike, so most pages are deflated."""

    runs: Runs = {}
    deflated: bytes = b""
    files: list[str] = []  # those that the deflated text refers to, where the search for digests finds them

    @classmethod
    def of(cls, runs: Runs) -> Self:
        text = to_json(runs)
        deflated = zlib.compress(text, level=1)
        if 2 * len(deflated) > len(text):  # as base64 it would save little
            return cls(runs)
        return cls(deflated=deflated, files=sorted({each.decode() for each in _DIGEST.findall(text)}))

    def opened(self) -> Runs:
        try:
            return _decode_runs(zlib.decompress(self.deflated)) if self.deflated else self.runs
        except (zlib.error, msgspec.DecodeError) as error:
            raise UnreadableRecord(f"a stored Page is damaged: {error}") from error
