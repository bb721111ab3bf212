"""Options and fixtures. Run these tests with scripts/recipes, which installs the libraries and starts MinIO."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import ACCESS_KEY, SECRET_KEY, Cluster

# As they were before `environment` replaced them: the one test that leaves loopback needs the way out.
ROUTE_TO_HUB = {
    name: value
    for name, value in os.environ.items()
    if name.startswith(("HF_HUB_", "HF_ENDPOINT")) or name.lower().endswith("_proxy")
}

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AZURE_STORAGE_ACCOUNT_NAME": "devstoreaccount1",
    "AZURE_STORAGE_ACCOUNT_KEY": "dGVzdC1zZWNyZXQta2V5",
    "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "ENABLE_ORBAX_PROMETHEUS_TELEMETRY": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--kills", type=int, default=3, help="how many times each kill test kills its job")
    parser.addoption("--seed", type=int, default=1, help="chooses the moments, and the disks that are lost")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory: pytest.TempPathFactory) -> None:
    home = tmp_path_factory.mktemp("home")
    (home / "tierfs").symlink_to(os.environ["TIERFS"])
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(ENVIRONMENT, HOME=str(home), PATH=f"{home}:{os.environ['PATH']}")


@pytest.fixture
def online(tmp_path: Path) -> dict[str, str]:
    """An environment in which the Hugging Face Hub can be reached, with no token and an empty cache."""
    variables = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    return {**variables, **ROUTE_TO_HUB, "HF_HOME": str(tmp_path / "huggingface")}


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[Cluster]:
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.kill_everything()
    # pytest shows them only if the test failed.
    cluster.print_logs()


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    # A teardown that went well is filed under no outcome.
    for report in terminalreporter.getreports(""):
        for name, value in report.user_properties:
            if name == "summary":
                terminalreporter.line(f"{report.head_line}: {value}")
