"""report.html in headless Chromium."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from memspan.plots import Report, sampling
from memspan.plots import page as page_module
from tests.plots.stores import FORMULA, MARKUP, make_answer, write_store

playwright = pytest.importorskip("playwright.sync_api", reason="browser tests need the playwright package")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="browser tests need chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Yield a page loader. On teardown, assert that nothing was logged and no other resource was requested."""
    context, console_messages, requests = browser.new_context(offline=True), [], []

    def load_page(path, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: console_messages.append(message.text))
        page.on("pageerror", console_messages.append)
        page.on("request", lambda request: request.url != path.as_uri() and requests.append(request.url))
        page.goto(path.as_uri())
        return page

    yield load_page
    context.close()
    assert console_messages == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == []


def test_page_starts_with_warning_comparison_and_accuracy_curve(open_page, special_text_page):
    page = open_page(special_text_page)
    assert "has not learned <the> task" in page.locator("main > :first-child").inner_text()
    assert page.locator("#comparison tbody th").all_inner_texts() == ["full", FORMULA] * 2  # decision, then comparison
    assert "verdict" in page.locator("table").first.inner_text()
    assert page.locator("#comparison figure h3").inner_text() == "Accuracy against history length"
    assert "memspan 0.1.0" in page.locator("section").last.inner_text()
    assert page.locator("#sample").is_hidden()


def test_filters_reduce_answer_count(open_page, special_text_page):
    page = open_page(special_text_page)
    assert page.inner_text("#count") == "1 to 10 of 24 answers"
    for name, value, expected_count in (
        ("arm", f"{FORMULA} · twin:mine", 12),
        ("question_type", "plain", 8),
        ("outcome", "seen but misread", 4),
    ):
        page.select_option(f"select[name={name}]", value)
        assert page.inner_text("#count").endswith(f"of {expected_count} answers")
    page.fill("input[name=text]", "NOTE 3")
    assert page.locator(".answer").count() == 1
    page.select_option("select[name=length_name]", "256")
    assert page.inner_text("#count") == "No answers match."


def test_pagination_reaches_last_answer(open_page, special_text_page):
    page = open_page(special_text_page)
    page.click("#next")
    page.click("#next")
    assert page.inner_text("#count") == "21 to 24 of 24 answers"
    assert page.is_disabled("#next")


def test_response_markup_is_escaped(open_page, special_text_page):
    page = open_page(special_text_page)
    first_answer = page.locator(".answer").first
    assert first_answer.locator("dd").all_inner_texts() == [
        "What is the code of locker 0?",
        "4711",
        MARKUP,
        "correct (score 1)",
    ]
    assert first_answer.locator("pre").all_text_contents() == [f"recalled {MARKUP}", "note 0"]
    assert page.locator("img, b, i").count() == 0
    assert page.title().startswith("memspan report")


def test_page_fits_360px_viewport(open_page, special_text_page):
    page = open_page(special_text_page, width=360)
    page.evaluate("document.querySelectorAll('details').forEach((node) => { node.open = true; })")
    assert all(300 <= panel.bounding_box()["width"] <= 360 for panel in page.locator(".panels svg").all())
    page.locator("[role=application]").first.press("End")
    tooltip_box = page.locator("#tooltip").bounding_box()
    assert 0 <= tooltip_box["x"] < tooltip_box["x"] + tooltip_box["width"] <= 360
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def download_file(page, path):
    with page.expect_download() as download:
        page.locator(f"a[data-file='{path}'][href]").press("Enter")
    assert download.value.suggested_filename == path.partition("/")[2]
    return download.value.path().read_bytes()


def test_page_without_sibling_files_provides_every_download(open_page, special_text_page, tmp_path):
    page, directory = open_page(special_text_page.copy_into(tmp_path)), special_text_page.parent
    paths = page.locator("a[download]").evaluate_all("links => links.map((link) => link.dataset.file)")
    assert sorted(paths) == sorted(path.relative_to(directory).as_posix() for path in directory.glob("*/*"))
    for stem, suffixes in (("figures/accuracy_by_length", "svg pdf csv"), ("tables/decision", "csv md tex")):
        for suffix in suffixes.split():
            assert download_file(page, f"{stem}.{suffix}") == (directory / f"{stem}.{suffix}").read_bytes()
    images = [
        Image.open(source).convert("L").resize((60, 60))
        for source in (io.BytesIO(download_file(page, "figures/failures.png")), directory / "figures/failures.png")
    ]
    assert np.corrcoef(*map(np.ravel, images))[0, 1] > 0.95


def test_keyboard_and_pointer_show_a_point_and_its_interval(open_page, special_text_page):
    page = open_page(special_text_page)
    plot = page.locator("#comparison [role=application]")
    plot.wait_for()
    page.locator("a[data-file='tables/comparison.tex'][href]").press("Tab")
    first_text = "full\nHistory length (tokens): 256\nAccuracy: 100% [60, 100]\n6 of 6 answers scored, 6 streams"
    assert page.inner_text("#tooltip") == first_text
    for key in ("ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    last_text = page.inner_text("#tooltip")
    assert last_text.startswith(f"{FORMULA}\nHistory length (tokens): 512\nAccuracy: 0% [0, 40]")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.dataset.file") == "figures/accuracy_by_length.svg"
    assert page.inner_text("#tooltip") == ""
    plot.press("End")
    marker_box = plot.locator("circle").bounding_box()
    page.keyboard.press("Escape")
    x, y = marker_box["x"] + marker_box["width"] / 2, marker_box["y"] + marker_box["height"] / 2
    pixel = Image.open(io.BytesIO(page.screenshot(clip={"x": x, "y": y, "width": 1, "height": 1}))).getpixel((0, 0))
    assert pixel[:3] == (0x77, 0x00, 0xBB)  # the colour of the first strategy that is not built in
    page.mouse.move(x + 3, y - 3)
    assert page.inner_text("#tooltip") == last_text


def test_commands_are_copied(open_page, special_text_page):
    page = open_page(special_text_page)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("[data-copy=commands]").press("Enter")
    page.get_by_text("Copied.").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == f"memspan report runs/{special_text_page.parent.name}"


def test_long_table_shows_all_rows_and_figures_need_not_be_inline(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "_INLINE_IMAGE_SHARE", 0)
    answers = [make_answer(1, length=256 << index) for index in range(6)]
    page = open_page(Report([write_store(tmp_path, {f"rag,k={k}": answers for k in range(9)})]).write())
    page.locator("image[href^='blob:']").first.wait_for(state="attached")
    assert Image.open(io.BytesIO(download_file(page, "figures/accuracy_by_length.png"))).width == 1020
    details = page.locator("details", has_text="Paired differences at each length")
    details.locator("summary").click()
    assert details.locator("tbody tr").count() == 200
    details.get_by_text("Show all 216 rows").press("Enter")
    assert details.locator("tbody tr").nth(215).inner_text().split("\t")[:3] == ["rag k=7", "rag k=8", "8k"]


def test_page_names_the_files_that_exceed_its_size_limit(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_PAGE_BYTES", 45_000)
    path = Report([write_store(tmp_path, {"full": [make_answer(1)]})]).write()
    assert path.stat().st_size <= 45_000
    page = open_page(path)
    page.get_by_text("PDF is too large for this page; see figures/accuracy_by_length.pdf").wait_for(timeout=5000)
    assert download_file(page, "tables/decision.csv") == (tmp_path / "tables/decision.csv").read_bytes()


def test_page_shows_notice_when_sampled(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ANSWERS", 5)
    page = open_page(
        Report([write_store(tmp_path, {"full": [make_answer(1, stream) for stream in range(30)]})]).write()
    )
    assert "a sample of 5 of the 30 answers" in page.inner_text("#sample")


def test_raw_reply_is_shown_only_if_it_differs_from_the_response(open_page, tmp_path):
    raw_reply = f"<think>{MARKUP}</think> 4711"
    answers = [make_answer(1, 0, raw_reply=raw_reply, finish_reason="length"), make_answer(1, 1, raw_reply=" 4711\n")]
    page = open_page(Report([write_store(tmp_path, {"full": answers})]).write())
    assert page.locator(".answer summary").all_inner_texts() == ["Raw reply"]
    assert page.locator(".answer pre").all_text_contents() == [raw_reply]
    assert page.locator(".answer dt", has_text="Finish reason").count() == 1
