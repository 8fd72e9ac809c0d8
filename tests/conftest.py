import os
import signal

import ml_dtypes  # noqa: F401  Lets a test name a dtype such as "bfloat16", whichever tests ran before it.
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from bundle._cli import command
from tests.support import emulators, oracles, servers

os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3",
    JAX_PLATFORMS="cpu",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)
# A background job inherits Ctrl-C as ignored, and would pass that on to the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_loops.py")


@pytest.fixture(scope="session")
def tf():
    return oracles.need("tensorflow")


@pytest.fixture(scope="session")
def torch():
    return oracles.need("torch")


@pytest.fixture(scope="session")
def jax():
    return oracles.need("jax")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    oracles.need("s3fs")
    with servers.seaweed(oracles.need_program("weed"), tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server():
    with emulators.gcs() as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    with emulators.azure() as server:
        yield server


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli():
    def run(*arguments, exits=0):
        result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result

    return run


@pytest.fixture(params=["as a small state", "as a large state"])
def either_size(request, monkeypatch):
    """A template is filled from what its verification read; or, past a size, by reading again."""
    if "large" in request.param:
        monkeypatch.setattr("bundle._state.restore.filling._HELD_SIZE", -1)
