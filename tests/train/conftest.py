from shared_hosts import TEST_SECONDS, host_fixture, two_hosts  # noqa: F401
from testbed import lan  # noqa: F401

from monarch_trio import Settings

# On a busy machine, notices of a slow start would get into the logs that these tests compare.
one_host = host_fixture(settings=Settings(patience=TEST_SECONDS))
