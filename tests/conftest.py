"""Fixtures that all test modules share."""

import signal

import pytest


def pytest_collection_modifyitems(items):
    """Run the tests of the shared cluster last, so that its threads affect no other test."""
    items.sort(key=lambda item: "shared_cluster" in item.fixturenames)


@pytest.fixture(scope="session", autouse=True)
def enable_keyboard_interrupt():
    """Make SIGINT raise KeyboardInterrupt. A shell's background job starts with it ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="session")
def shared_cluster():
    import dask
    from dask_cluster import start_cluster

    # By default, the cluster removes a killed worker that takes over 15 s to restart.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        start_cluster() as cluster,
    ):
        yield cluster


@pytest.fixture
def synchronous_scheduler(request):
    """The Dask scheduler with the least overhead, unless the test has a client."""
    import dask

    has_client = "client" in request.fixturenames
    with dask.config.set({} if has_client else {"scheduler": "synchronous"}):
        yield


@pytest.fixture
def local_shards():
    from dask_layouts import keep_shards_in_process

    with keep_shards_in_process():
        yield


@pytest.fixture
def client(shared_cluster):
    """The default Dask client during one test, on two worker processes with one thread each."""
    from distributed import Client

    with Client(shared_cluster) as connected_client:
        yield connected_client
