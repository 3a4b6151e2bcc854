from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def openb():
    folder = Path(__file__).parents[2] / "shared/data/openb"
    if not folder.is_dir():
        pytest.skip("the openb trace is not in ../shared/data/openb")
    return folder
