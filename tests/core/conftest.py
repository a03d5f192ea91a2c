import pytest
from core_support import Program
from shared_hosts import one_host  # noqa: F401


@pytest.fixture
def program(tmp_path):
    """Starts scripts as controllers of their own, and fails if one leaves a process behind."""
    started = []

    def start(source, **options):
        started.append(Program(source, tmp_path, **options))
        return started[-1]

    yield start
    assert [leftover for each in started for leftover in each.close()] == []
