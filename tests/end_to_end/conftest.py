import pytest

from tests.processes import Processes
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(save_tiny_model("llama", tmp_path_factory.mktemp("model")))


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes
