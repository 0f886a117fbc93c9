"""`make conformance`. A process for every agent of every case is too slow for `make test`."""

import pytest

from tests.support.conformance import assert_expected, cases, run_with_the_command


@pytest.mark.parametrize("case", cases("routing.jsonl"))
def test_through_guildry_run(case, tmp_path):
    assert_expected(case, run_with_the_command(case, tmp_path))
