import pytest

from tests import tiny_models


def pytest_collection_modifyitems(items):
    """Tests of the default model go last, so that a download begun beside the suite has time to end."""
    items.sort(key=lambda item: item.get_closest_marker("download") is not None)


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A reply that fills its context takes minutes."""
    return tiny_models.write_granite(tmp_path_factory.mktemp("models") / "long.gguf", context=65536)
