"""Compaction holds only the runs that haven't ended, and keeps a run's records together."""

from guildry.durable import paging
from guildry.durable.pages import Packed


def test_ended_runs_leave_in_full_pages_and_an_open_one_waits_for_its_outcome(monkeypatch):
    monkeypatch.setattr(paging, "_PAGE_BYTES", 60)
    quick = [(f"quick{n}", kind) for n in range(30) for kind in ("run", "journal", "outcome")]
    held, pages = paging.Unpaged(), []
    for revision, (run, kind) in enumerate([("slow", "run"), *quick, ("slow", "outcome"), ("open", "run")]):
        held.add(run, Packed(kind, "_", revision, 0, "x" * 10))
        pages += held.take_full_pages()
        assert len(held.ended) + len(held.unended) <= 4

    assert [len(page) for page in pages] == [2] * 15
    assert {len(records) for page in pages for records in page.values()} == {3}
    assert [[each.kind for each in held.ended["slow"]], list(held.unended)] == [["run", "outcome"], ["open"]]
