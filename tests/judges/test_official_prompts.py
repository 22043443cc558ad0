import json

import pytest

from memspan import Gold, InputError
from memspan.judges.base import Case, JudgeRunner, build_judge
from tests.fake_server import make_completion

# The same structure as the official script, with other prompts.
SCRIPT = """
raise SystemExit("the script was executed")

def build(task, question, answer, response, abstention=False):
    if not abstention:
        if task in ["single-session-user", "multi-session"]:
            template = "plain {}|{}|{}."
        elif task == "temporal-reasoning":
            template = "dates {}|{}|{}."
        elif task == "knowledge-update":
            template = "latest {}|{}|{}."
        elif task == "single-session-preference":
            template = "taste {}|{}|{}."
    else:
        template = "absent {}|{}|{}."
    return template.format(question, answer, response)
"""


@pytest.fixture
def script_path(tmp_path):
    path = tmp_path / "checkout/src/evaluation/evaluate_qa.py"
    path.parent.mkdir(parents=True)
    path.write_text(SCRIPT)
    return path


@pytest.fixture
def judge_spec(server, script_path):
    server.respond = lambda _: (200, make_completion("Yes the response is correct"))
    return f"{server.spec},official={script_path.parents[2]}"


def test_prompts_are_the_templates_of_the_checkout(server, judge_spec):
    question_types = ["multi-session", "temporal-reasoning", "knowledge-update", "single-session-preference", "other"]
    golds = [*(Gold("G", name) for name in question_types), Gold("G", "knowledge-update", unanswerable=True)]
    cases = [Case(f"Q{index}", gold, "R {}") for index, gold in enumerate(golds)]
    assert [verdict.score for verdict in JudgeRunner(build_judge(judge_spec), 1).judge_cases(cases, None)] == [1] * 6
    assert {request["messages"][0]["content"] for request in server.requests} == {
        f"{prefix} Q{index}|G|R {{}}."
        for index, prefix in enumerate(["plain", "dates", "latest", "taste", "plain", "absent"])
    }


def test_key_depends_on_templates_and_not_on_path(server, judge_spec, script_path):
    key = build_judge(judge_spec).key
    assert key == build_judge(f"{server.spec},official={script_path}").key != build_judge(server.spec).key
    script_path.write_text(SCRIPT.replace("dates", "days"))
    assert build_judge(judge_spec).key != key


@pytest.mark.parametrize(
    ("script", "message"),
    [("def (", "not valid Python"), (SCRIPT.replace("latest {}|", ""), "no prompt template for knowledge-update")],
)
def test_unusable_script_raises_input_error(judge_spec, script_path, script, message):
    script_path.write_text(script)
    with pytest.raises(InputError, match=message):
        build_judge(judge_spec)


def test_output_has_bare_model_name_and_only_known_ids(run_cli, judge_spec, longmemeval, tmp_path):
    rows = [{"question_id": question_id, "hypothesis": "beige"} for question_id in ("q0", "unknown")]
    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ("--task", f"longmemeval:{longmemeval}", "--judge", judge_spec, "--out", "judged.jsonl")
    assert run_cli("judge", "answers.jsonl", *arguments)[0] == 0
    label = json.loads((tmp_path / "judged.jsonl").read_text())["autoeval_label"]
    model_name = judge_spec.removeprefix("openai:").partition(",")[0]
    assert (label["model"], label["label"], label["judge"]) == (model_name, True, judge_spec)
