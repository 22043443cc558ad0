"""The manual offers `probes/updates.py` as an example, so a user's copy of the 0.2.0 file must keep working."""

import shutil
import sys
from pathlib import Path

import pytest

from memspan.conformance import TASK_CHECKS
from tests.probes.test_probes import generate_events

# The suffix keeps formatters and renaming tools from editing the file.
FROZEN_SOURCE = Path(__file__).with_name("updates_0_2_0.py.txt")


@pytest.fixture
def plug_in_spec(tmp_path, monkeypatch):
    shutil.copy(FROZEN_SOURCE, tmp_path / "copied_updates.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield "copied_updates:Updates"
    sys.modules.pop("copied_updates", None)


@pytest.mark.parametrize("options", ["", ",changes=4,every=24,absent=0.25,shots=2"])
def test_copied_probe_generates_same_events_as_built_in_probe(plug_in_spec, options):
    actual_events = generate_events(plug_in_spec + options, lengths=(512, 2048))
    assert actual_events[-1].asks
    assert actual_events == generate_events("updates" + options, lengths=(512, 2048))


@pytest.mark.parametrize("check", TASK_CHECKS)
def test_copied_probe_passes_conformance_check(plug_in_spec, check):
    check(plug_in_spec)
