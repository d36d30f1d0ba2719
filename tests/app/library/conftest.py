import pyarrow as pa
import pytest

import pgcn
from tests.shop import build_shop_events


@pytest.fixture(scope="session")
def model():
    return pgcn.fit(pa.Table.from_pylist(build_shop_events(40)), epochs=2)
