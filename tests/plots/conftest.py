import pytest

from memspan.plots import Report
from tests.plots import stores


@pytest.fixture(scope="session")
def special_text_page(tmp_path_factory):
    """The report.html of a small run whose strings contain each output format's special characters."""
    return Report([stores.write_special_text_store(tmp_path_factory.mktemp("special_text"))]).write()


@pytest.fixture(scope="session")
def budget_directory(tmp_path_factory):
    return stores.write_budget_store(tmp_path_factory.mktemp("budgets"))


@pytest.fixture(scope="session")
def twelve_arm_directory(tmp_path_factory):
    return stores.write_twelve_arm_store(tmp_path_factory.mktemp("twelve_arms"))
