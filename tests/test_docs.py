"""The manual's `bash`, `python` and `toml` blocks run offline, page by page, and its links resolve."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import memspan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    return re.findall(r"^```(bash|python|toml)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run_successfully(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, source in extract_code_blocks(page):
        if language == "toml":
            if "task" in tomllib.loads(source):
                assert memspan.run(out=tmp_path / "toml", progress=False, **tomllib.loads(source)).rows()
            continue
        command = ["bash", "-ec", source] if language == "bash" else [sys.executable, "-c", source]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, f"{source}\n{process.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_existing_files_and_anchors(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
