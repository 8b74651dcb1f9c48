import os

import pytest

from leaffold.spark.cluster.settings import get_local_variables

# Test processes run in parallel, and spinning OpenMP threads would starve the others.
os.environ.setdefault("GOMP_SPINCOUNT", get_local_variables()["GOMP_SPINCOUNT"])


@pytest.fixture(scope="session")
def spark():
    from leaffold.spark.cluster.session import create_local_session

    session = create_local_session("local[2]", **{"spark.driver.memory": "2g"})
    yield session
    session.stop()
