from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """End-to-end tests share one worker and its control plane. The rest run beside them."""
    for item in items:
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.xdist_group("e2e"))


@pytest.fixture(scope="session")
def openb():
    folder = Path(__file__).parents[2] / "shared/data/openb"
    if not folder.is_dir():
        pytest.skip("the openb trace is not in ../shared/data/openb")
    return folder
