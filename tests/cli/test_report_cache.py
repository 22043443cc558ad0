import pytest

from memspan.plots import Report
from tests.scripted import CONSTANT_MODEL

RUN_ARGUMENTS = ("run", "--task", "needle", "--model", CONSTANT_MODEL, "--strategy", "none", "--out", "run")


@pytest.fixture
def written_reports(monkeypatch):
    """The directories of the reports drawn so far. Only a placeholder page is written."""
    directories = []

    def write_page(_, directory):
        directories.append(directory)
        directory.mkdir(exist_ok=True)
        (directory / "report.html").write_text(str(len(directories)))

    monkeypatch.setattr(Report, "write", write_page)
    return directories


def test_a_report_with_nothing_new_prints_the_same_and_draws_nothing(run_cli, written_reports):
    _, expected, _ = run_cli(*RUN_ARGUMENTS)
    assert run_cli(*RUN_ARGUMENTS)[1] == run_cli("report", "run")[1] == expected
    assert len(written_reports) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        (*RUN_ARGUMENTS, "--streams", 6),
        (*RUN_ARGUMENTS, "--strategy", "none,label=Blind"),
        ("judge", "run", "--judge", f"model:{CONSTANT_MODEL}"),
        ("drop", "run", "--length", "512", "--yes"),
        ("report", "run", "--at", "512"),
        ("report", "run", "--out", "elsewhere"),
    ],
)
def test_a_change_of_answers_or_options_draws_again(run_cli, written_reports, arguments):
    run_cli(*RUN_ARGUMENTS)
    assert (run_cli(*arguments)[0], len(written_reports)) == (0, 2)


@pytest.mark.parametrize("name", ["report.html", ".report-cache"])
def test_a_changed_file_draws_again(run_cli, written_reports, tmp_path, name):
    run_cli(*RUN_ARGUMENTS)
    (tmp_path / "run" / name).write_text("[]")
    assert (run_cli("report", "run")[0], len(written_reports)) == (0, 2)
