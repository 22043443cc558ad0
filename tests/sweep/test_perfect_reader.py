"""A reader that remembers everything scores 100%, however it words its reply."""

from functools import partial

import pytest

from tests.reply_styles import CODEC_READER, PLUG_IN_READER, REPLY_STYLES, make_server_response, make_styled_reply

PROBES = ["pets", "pets,ask=age", "needle", "needle,values=3,every=32", "kv", "updates", "chain", "order", "icl"]
# Each of these holds all the evidence of a 512-token history.
STRATEGIES = [
    "full",
    "recurrent",
    "truncate,window=1k",
    "rag,k=50,reading=direct",
    "rag,k=50,note_tokens=1k",
    "rag,k=50,reading=con-separate,note_tokens=1k",
    "summarise,budget=1k,recent=256",
    "oracle",
]


@pytest.fixture(params=["plug-in", "codec", "server"])
def make_model(request):
    def make_spec(style):
        if request.param != "server":
            return f"{PLUG_IN_READER if request.param == 'plug-in' else CODEC_READER},style={style}"
        server = request.getfixturevalue("server")
        server.respond = partial(make_server_response, make_reply=partial(make_styled_reply, style=style))
        return server.spec

    return make_spec


def get_failures(rows):
    return [
        (row["task"], row["strategy"], row["gold"], row["raw_reply"], row["error"]) for row in rows if row["score"] != 1
    ]


@pytest.mark.parametrize("style", REPLY_STYLES)
def test_every_style_scores_on_every_probe(run_sweep, make_model, style):
    rows = run_sweep(task=PROBES, strategy="full", model=make_model(style), lengths=512, streams=1, questions=2)
    assert {row["task"] for row in rows} == set(PROBES)
    assert get_failures(rows) == []


def test_every_strategy_scores_on_every_probe(run_sweep, make_model):
    rows = run_sweep(task=PROBES, strategy=STRATEGIES, model=make_model("mixed"), lengths=512, streams=1, questions=2)
    assert set(STRATEGIES) - {row["strategy"] for row in rows} in ({"full"}, {"recurrent"})
    assert get_failures(rows) == []


@pytest.mark.parametrize("strategy", ["full", "truncate", "rag,k=50,reading=direct"])
def test_a_preamble_scores_in_a_nearly_full_window(run_sweep, make_model, strategy):
    model = f"{make_model('preamble')},window=800"
    assert get_failures(run_sweep(task="needle", strategy=strategy, model=model, lengths=512, streams=1)) == []
