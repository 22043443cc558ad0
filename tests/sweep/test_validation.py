"""Invalid arms are left out at planning, or marked when they run."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import memspan
from memspan import InputError
from memspan.store.twin_training import check_stored_twin
from memspan.sweep.config import load_sweep
from memspan.sweep.plan import make_plan
from tests.plots.test_figures import get_figure_texts
from tests.samples import make_longmemeval_records, write_json
from tests.scripted import PERFECT_MODEL

STORE_DIRECTORY = Path(__file__).parents[1] / "store"
TWIN_SETTINGS = {"strategy": "full", "model": "twin:attention", "lengths": 512, "streams": 1, "questions": 2}


@pytest.fixture
def plan_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prose.txt").write_text(" ".join(f"The river bent {index} times." for index in range(400)))
    return lambda **settings: make_plan(load_sweep(None, settings))


@pytest.mark.parametrize(
    ("task", "expected_mismatch"),
    [
        ("kv", "kv"),
        ("updates", "updates"),
        ("needle,indirect=true", "needle,indirect=true"),
        ("needle,every=48,values=2", "needle,values=2"),
        ("needle,distractors=1", "needle,distractors=1"),
        ("pets,ask=age,absent=0.5", "pets,absent=0.5"),
        ("needle,filler=prose.txt", "the filler file:prose.txt"),
        ("pets,every=32,filler=prose.txt", "the filler file:prose.txt"),
    ],
)
def test_twin_is_refused_outside_its_training(plan_sweep, task, expected_mismatch):
    with pytest.raises(InputError, match=f"never trained on {expected_mismatch}, .*--allow-invalid"):
        plan_sweep(task=task, **TWIN_SETTINGS)
    (arm,) = plan_sweep(task=task, allow_invalid=True, **TWIN_SETTINGS).arms
    task_part, _, model_part = arm.get_parts()
    assert arm.warnings == (check_stored_twin(task_part, model_part),)


def test_twin_accepts_any_layout_of_its_training_tasks(plan_sweep):
    tasks = [
        *("needle,every=100", "needle,age=64", "needle,facts=2,place=early", "needle,values=1,shots=2"),
        *("pets,names=common,ask=age,every=32", "pets,filler=prose.txt"),
    ]
    plan = plan_sweep(task=tasks, **TWIN_SETTINGS)
    assert (len(plan.arms), plan.notes) == (len(tasks), [])
    assert not any(arm.warnings or check_stored_twin(*arm.get_parts()[::2]) for arm in plan.arms)


def test_card_determines_the_valid_tasks(plan_sweep, tmp_path):
    twin_directory = shutil.copytree(STORE_DIRECTORY / "twins-format-1/rwkv", tmp_path / "twin")
    card = json.loads((twin_directory / "twin.json").read_bytes())
    card["training"]["settings"]["tasks"] = ["kv,digits=12", "uninstalled_module:Probe"]
    write_json(twin_directory / "twin.json", card)
    tasks = ["kv", "kv,digits=12", "kv,digits=12,every=64", "needle"]
    plan = plan_sweep(**TWIN_SETTINGS | {"task": tasks, "model": f"twin:{twin_directory}"})
    assert [arm.task.label for arm in plan.arms] == ["kv,digits=12"]


def test_only_the_invalid_arm_is_left_out(plan_sweep, longmemeval):
    plan = plan_sweep(task=f"longmemeval:{longmemeval}", strategy=["full", "none"], model=["twin:rwkv", PERFECT_MODEL])
    assert [arm.model.label for arm in plan.arms] == [PERFECT_MODEL] * 2
    (note,) = plan.notes
    assert note.startswith(f"left out longmemeval:{longmemeval} with twin:rwkv: never trained on longmemeval")


def test_allowed_invalid_arm_is_marked_everywhere_and_resumes(run_cli, tmp_path):
    command = "run --task kv --task needle --strategy full --model twin:attention --lengths 256 --streams 1 --out run"
    exit_status, stdout, stderr = run_cli(*command.split(), "--allow-invalid")
    assert exit_status == 0
    invalid_counts = {table.split()[0]: table.count("full (invalid)") for table in re.split(r"\n(?=\w+ · )", stdout)}
    assert (invalid_counts, stdout.count("(invalid)")) == ({"kv": 1, "needle": 0}, 1)
    assert "Note: twin:attention: never trained on kv" in stderr
    report = memspan.load(tmp_path / "run").report()
    for figure in report.figures().values():
        assert "never trained on kv" in " ".join(get_figure_texts(figure))
    for name, table in report.tables().items():
        assert (table["arm"].str.endswith("(invalid)") == (table["task"] == "kv")).all()
        assert "never trained on kv" in (tmp_path / f"run/tables/{name}.md").read_text(encoding="utf-8")
    assert len(make_plan(load_sweep(None, TWIN_SETTINGS | {"task": "kv", "out": "run"})).arms) == 1


def test_invalid_arm_of_a_format_1_run_is_marked(tmp_path):
    directory = shutil.copytree(STORE_DIRECTORY / "format-1-sweep", tmp_path / "run")
    assert not memspan.load(directory).report().summary()["arm"].str.contains("invalid").any()
    with closing(sqlite3.connect(directory / "run.sqlite")) as connection, connection:
        connection.execute("UPDATE parts SET detail = json_set(detail, '$.options.values', 3) WHERE label = 'needle'")
    arm_names = memspan.load(directory).report().summary()["arm"]
    assert arm_names.str.contains("twin:").sum() == 7
    assert (arm_names.str.endswith("(invalid)") == arm_names.str.contains("twin:")).all()


def test_full_is_left_out_beside_recurrent_on_a_recurrent_model(plan_sweep):
    plan = plan_sweep(task="needle", strategy=["full", "recurrent"], model=["twin:attention", "twin:rwkv"])
    actual_arms = [(arm.strategy.label, arm.model.label) for arm in plan.arms]
    assert actual_arms == [("full", "twin:attention"), ("recurrent", "twin:rwkv")]
    assert "left out full with twin:rwkv: on a recurrent model it is the same memory as recurrent" in plan.notes
    groups = [{"strategy": "full", "task": "pets"}, {"strategy": "recurrent", "task": "needle"}]
    assert len(plan_sweep(model="twin:rwkv", group=groups).arms) == 2


def test_paid_reader_is_refused_if_no_question_can_be_judged(plan_sweep, server, tmp_path):
    records = [record | {"question_type": "single-session-preference"} for record in make_longmemeval_records(3)]
    settings = {"task": f"longmemeval:{write_json(tmp_path / 'all.json', records)}", "strategy": "full"}
    with pytest.raises(InputError, match="match can score none of its questions"):
        memspan.run(model=server.spec, progress=False, **settings)
    assert server.requests == []
    records[-1]["question_type"] = "multi-session"
    for overrides in (
        {"judge": server.spec},
        {"allow_invalid": True},
        {"model": PERFECT_MODEL},
        {"task": f"longmemeval:{write_json(tmp_path / 'some.json', records)}"},
    ):
        assert [arm.warnings for arm in plan_sweep(**settings | {"model": server.spec} | overrides).arms] == [()]


def test_paid_writer_without_a_reader_needs_known_evidence(plan_sweep, server, tmp_path, longmemeval):
    records = [record | {"question_id": f"{record['question_id']}_abs"} for record in make_longmemeval_records(2)]
    settings = {"strategy": f"rag,expand=facts,writer=[{server.spec}]", "model": "none"}
    with pytest.raises(InputError, match="none of its questions has known evidence"):
        plan_sweep(task=f"longmemeval:{write_json(tmp_path / 'unanswerable.json', records)}", **settings)
    assert len(plan_sweep(task=f"longmemeval:{longmemeval}", **settings).arms) == 1
