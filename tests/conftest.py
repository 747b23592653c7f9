import os
from pathlib import Path

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from explorank.service.settings import StoreSettings
from tests.servers import RedisServer

threadpool_limits(1)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the processes that tests start

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of public data sets. Tests that use it are skipped where it is absent."""
    directory = Path(os.environ.get("EXPLORANK_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public data sets are absent; docs/development.md says where they go")
    return directory


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    """The URL of an empty Redis."""
    shared_redis.client.flushall()
    return shared_redis.url


@pytest.fixture(scope="module")
def dask_cluster():
    """A Dask scheduler with two worker processes. A nanny replaces a worker that dies."""
    distributed = pytest.importorskip("distributed")
    no_dashboard = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **no_dashboard) as local_cluster:
        yield local_cluster


@pytest.fixture(params=["sqlite", "redis"])
def store_settings(request, tmp_path):
    """An empty store of each kind."""
    url = request.getfixturevalue("redis_url") if request.param == "redis" else None
    return StoreSettings(redis_url=url, data_dir=tmp_path / "store", timeout=10)


@pytest.fixture
def store_options(store_settings):
    """The store of `store_settings`, as command-line options."""
    redis_options = ["--redis-url", store_settings.redis_url] if store_settings.redis_url else []
    return [*redis_options, "--data-dir", str(store_settings.data_dir), "--store-timeout", "10"]


@pytest.fixture(scope="session")
def model_directory():
    """The default text model's files. Tests that use it are skipped without the extra or the download."""
    pytest.importorskip("fastembed", reason="fastembed's onnxruntime has no wheel for Python 3.15")
    from huggingface_hub import snapshot_download

    from explorank.data.text_embedding import DEFAULT_TEXT_MODEL

    try:
        return snapshot_download(DEFAULT_TEXT_MODEL, allow_patterns=["onnx/model.onnx", "*.json"])
    except OSError as error:
        pytest.skip(f"{DEFAULT_TEXT_MODEL} cannot be downloaded: {error}")
