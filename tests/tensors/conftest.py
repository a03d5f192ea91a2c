import pytest
from tensor_stage import open_stage


@pytest.fixture(scope="module")
def stage():
    with open_stage() as stage:
        yield stage
