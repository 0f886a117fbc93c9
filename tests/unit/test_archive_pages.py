import base64
import random

import pytest
from msgspec import Raw

from guildry.core.codec import UnreadableRecord, decode, encode, to_json
from guildry.durable.pages import Packed, Page

DIGEST = "sha256:" + "ab" * 32


def runs_of(bodies):
    return {str(n): Raw(to_json([Packed("run", "_", n, 0, body)])) for n, body in enumerate(bodies)}


def test_like_records_shrink_and_their_files_can_still_be_searched_for():
    runs = runs_of([*(f'{{"n":{n},"text":"{"é" * 99}"}}' for n in range(99)), f'{{"digest":"{DIGEST}"}}'])
    stored = encode(Page.of(runs))

    assert len(stored) < len(to_json(runs)) / 5
    assert DIGEST.encode() in stored
    assert decode(stored, Page).opened() == runs


def test_a_page_that_would_not_shrink_stays_text():
    runs = runs_of([base64.b64encode(random.Random(1).randbytes(9000)).decode()])

    assert decode(encode(Page.of(runs)), Page) == Page(runs)


def test_a_damaged_page_is_named():
    with pytest.raises(UnreadableRecord, match="Page is damaged"):
        Page(deflated=b"not deflated").opened()
