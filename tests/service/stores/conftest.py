import pytest

from tests.servers import run_redis_cluster


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with run_redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture
def cluster(shared_cluster):
    """Three empty primaries."""
    for node in shared_cluster:
        node.client.flushall()
    return shared_cluster
