import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from memspan.cli.output import exit_on_interrupt, get_journal_path, open_output, print_stderr, print_table


def evaluate_retriever(
    task: Annotated[str, Option(help="longmemeval:s, or longmemeval:PATH.")],
    retriever: Annotated[str, Option(help="bm25, dense:MODEL, hybrid or oracle.")] = "bm25",
    granularity: Literal["session", "turn"] = "session",
    profile: Annotated[Literal["standard", "official"], Option(help="official compares with papers.")] = "standard",
    expand: Annotated[Literal["summary", "keyphrases", "facts"] | None, Option(help="Add to each key.")] = None,
    join: Annotated[Literal["merge", "separate", "replace"], Option(help="How an expansion joins its key.")] = "merge",
    time_aware: Annotated[bool, Option("--time-aware", help="Rank the question's date range first.")] = False,
    writer: Annotated[str | None, Option(help="The model for --expand and --time-aware.")] = None,
    limit: Annotated[int | None, Option(min=1, help="A seeded sample, in proportion to the question types.")] = None,
    seed: int = 0,
    workers: Annotated[int, Option(min=1, max=1024, help="Concurrent requests to the writer.")] = 16,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of a table.")] = False,
    out: Annotated[Path | None, Option(help="Write LongMemEval's retrieval log here.")] = None,
) -> None:
    """Measure retrieval on LongMemEval, with no reader."""
    from rich.console import Console
    from rich.progress import track

    from memspan.benchmark.longmemeval import retrieval
    from memspan.benchmark.longmemeval.profiles import PROFILES
    from memspan.benchmark.longmemeval.retrieval_summary import METRIC_NAMES, RetrievalSummary
    from memspan.benchmark.longmemeval.task import build_task, sample_entries
    from memspan.inference.journal import Journal
    from memspan.inference.scheduler import BatchScheduler
    from memspan.memory_strategies.retrieval.search import Search
    from memspan.specs import Builder
    from memspan.store.writing import RunWriter

    retriever_component, writer_model = (
        Builder().build_and_prepare("retriever", retriever),
        Builder().build_and_prepare("model", writer) if writer else None,
    )
    search = Search(
        retriever=retriever_component,
        items=granularity,
        expand=expand,
        join=join,
        time_aware=time_aware,
        writer=writer_model,
    )
    corpus = build_task(task).corpus
    entries, scheduler = sample_entries(list(corpus.entries.values()), limit, seed), BatchScheduler(workers)
    summary = RetrievalSummary(PROFILES[profile].get_reported_level(granularity == "session"))
    with exit_on_interrupt(), ExitStack() as stack:
        log_file = stack.enter_context(open_output(out)) if out else None
        journal = Journal(
            stack.enter_context(RunWriter(get_journal_path(out))) if out and writer_model else None, scheduler
        )

        def measure_retrieval() -> None:
            results = retrieval.evaluate_retrieval(corpus, entries, search, PROFILES[profile], journal)
            records, console = corpus.iter_raw_records(entries), Console(stderr=True)
            for result in track(results, "Retrieving", len(entries), console=console, disable=not console.is_terminal):
                summary.add_result(result)
                if log_file:
                    log_file.write(
                        json.dumps(next(records) | {"retrieval_results": result.build_log_record()}, default=float)
                        + "\n"
                    )

        scheduler.run([measure_retrieval])
    record = summary.build_record()
    if as_json:
        settings = {"task": task, "checksum": corpus.checksum, "limit": limit, "seed": seed, "profile": profile}
        settings |= {"retriever": retriever, "granularity": granularity, "expand": expand, "join": expand and join}
        print(json.dumps({**settings, "time_aware": time_aware, "writer": writer, **record}))
    else:
        title = f"{retriever}, {profile} profile, over {summary.level}s, n = {record['questions']}"
        print_table(("k", *METRIC_NAMES, ""), summary.format_rows(), title)
    for note in summary.list_notes():
        print_stderr(note)
