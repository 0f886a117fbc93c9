import os

import pytest

from tests.e2e.cluster import Namespace, system

FAILED = pytest.StashKey[bool]()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make e2e`; `make e2e-full` runs it")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        item.stash[FAILED] = True
    return report


@pytest.fixture(scope="session", autouse=True)
def test_cluster():
    # These tests delete pods and uninstall the chart: never on whatever cluster kubectl points at.
    if not os.environ.get("GUILDRY_TEST_CLUSTER"):
        pytest.exit("run these tests with `make e2e`, or `hack/cluster run pytest tests/e2e`", 2)


@pytest.fixture
def new_namespace(request):
    made = []

    def make(name=None):
        made.append(Namespace.create(name))
        return made[-1]

    yield make
    if request.node.stash.get(FAILED, False):
        print(*(each.describe() for each in made), sep="\n")
        print(system.kubectl("logs", "deployment/guildry-operator", "--tail", 60, check=False))
    for each in made:
        each.delete()


@pytest.fixture
def namespace(new_namespace):
    return new_namespace()
