import pytest

import memspan
from memspan import Gold, InputError
from memspan.judges.base import Case, JudgeRunner, build_judge
from tests.fake_server import make_completion
from tests.scripted import CONSTANT_MODEL, ConstantBackbone

PLUG_IN_MODULE = "tests.judges.plug_in_rule"
# For the response "red kite" and each of the plug-in's `GOLD_TEXTS`.
EXPECTED_METRICS = [{"f1": 1, "recall": 1}, {"f1": 4 / 7, "recall": 2 / 5}, {"f1": 0, "recall": 0}]
# Each built-in rule's gold, a response, and the expected score.
BUILT_IN_CASES = [
    (Gold("12", "", "free-text", ("12", "13")), "thirteen", 1),
    (Gold("4821", "", "values", ("4821",), r"\d{4}"), "4821 or 1234", 0),
    (Gold("", "", "contains-all", ("Oslo", "Riga", "Lyon", "Turin")), "OSLO", 0.25),
    (Gold("", "", "contains-any", ("Oslo", "Riga")), "riga", 1),
    (Gold("", "", "normalised-any", ("The U.S. Navy",)), "us navy", 1),
    (Gold("", "", "ranking", ("1", "2", "3"), grades=(0, 0, 1)), "1 > 2 > 3", 0.5),
]


def run_plug_in_task(output_directory, rule=None, **settings):
    task = f"{PLUG_IN_MODULE}:PurchaseTask" + (f",rule=[{rule}]" if rule else "")
    model = f"{CONSTANT_MODEL},reply=red kite"
    return memspan.run(task=task, strategy="full", model=model, out=output_directory, progress=False, **settings)


def score_built_in_cases(judge_spec):
    cases = [Case("How many kites do I own?", gold, response) for gold, response, _ in BUILT_IN_CASES]
    return [verdict.score for verdict in JudgeRunner(build_judge(judge_spec), 1).judge_cases(cases, None)]


def test_match_judge_applies_rule_named_by_gold():
    assert score_built_in_cases("match") == [expected_score for *_, expected_score in BUILT_IN_CASES]


def test_model_judge_scores_only_model_judged_rules(server):
    server.respond = lambda request_body: (
        200,
        make_completion("no" if "12 or 13" in request_body["messages"][0]["content"] else "yes"),
    )
    assert score_built_in_cases(server.spec) == [0, 1, 0.25, 1, 1, 0.5]
    assert len(server.requests) == 2


def test_rule_is_built_once_per_spec():
    judge, spec = build_judge("match"), f"{PLUG_IN_MODULE}:TokenF1"
    assert judge.get_rule(spec) is judge.get_rule(spec)
    assert (judge.get_rule(spec).threshold, judge.get_rule(f"{spec},threshold=0.9").threshold) == (0.5, 0.9)


def test_unknown_rule_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"rule 'contains-al'.*contains-all"):
        run_plug_in_task(tmp_path, "contains-al")


@pytest.mark.parametrize(
    ("rule", "expected_scores"), [(None, [1, 1, 0]), (f"{PLUG_IN_MODULE}:TokenF1,threshold=0.9", [1, 0, 0])]
)
def test_plug_in_rule_metrics_are_stored(tmp_path, rule, expected_scores):
    rows = run_plug_in_task(tmp_path, rule).rows()
    assert [row["score"] for row in rows] == expected_scores
    assert [row["metrics"] for row in rows] == EXPECTED_METRICS


@pytest.mark.parametrize(("class_name", "expected_scores"), [("TokenF1", [1, 1, 0]), ("ModelJudgedTokenF1", [0, 0, 0])])
def test_model_judge_keeps_plug_in_rule_metrics(tmp_path, server, class_name, expected_scores):
    server.respond = lambda _: (200, make_completion("no"))
    rows = run_plug_in_task(tmp_path, f"{PLUG_IN_MODULE}:{class_name}", judge=server.spec).rows()
    assert [row["score"] for row in rows] == expected_scores
    assert [row["metrics"] for row in rows] == EXPECTED_METRICS


def test_failed_model_judge_keeps_plug_in_rule_metrics(tmp_path):
    judge = ConstantBackbone(window=16)
    rows = run_plug_in_task(tmp_path, f"{PLUG_IN_MODULE}:ModelJudgedTokenF1", judge=judge).rows()
    assert [(row["status"], row["metrics"]) for row in rows] == [("unjudged", metrics) for metrics in EXPECTED_METRICS]
