import asyncio
import io
import types

import pytest

from guildry.cli.batch import Batch, BatchOptions
from guildry.cli.terminal import print_json
from guildry.cli.window import Window


async def test_results_that_were_ready_are_printed_although_a_later_one_raises(capfd):
    batch = Batch(None, None, BatchOptions(None, None, "format", (), False, None), Window(4))
    first, second, broken = (asyncio.Future() for _ in range(3))
    first.set_result({"n": 1})
    second.set_result({"n": 2})
    broken.set_exception(LookupError())
    for each in (first, second, broken):
        batch._in_order.put_nowait(each)
    with pytest.raises(LookupError):
        await batch._print_results()
    assert capfd.readouterr().out == '{"n":1}\n{"n":2}\n'


def test_output_is_whole_although_each_write_is_cut_short(monkeypatch):
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:3])

    monkeypatch.setattr("sys.stdout", types.SimpleNamespace(buffer=(written := Slow())))
    print_json({"n": 1}, {"n": 2})
    assert written.getvalue() == b'{"n":1}\n{"n":2}\n'
