from hack.surface import promised, surface


def test_nothing_public_has_gone_and_everything_public_is_listed():
    now, listed = surface(), promised()
    assert sorted(listed - now) == [], "programs may depend on these"
    assert sorted(now - listed) == [], "run `make generate`"
