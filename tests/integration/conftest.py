import pytest

from guildry.local.binary import find_nats_server


@pytest.fixture(scope="session", autouse=True)
def nats_server_is_fetched():
    """Or else the first command to need it says so, in output that its test compares."""
    find_nats_server()
