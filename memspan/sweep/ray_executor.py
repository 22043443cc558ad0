"""Runs episodes on long-lived Ray workers. They report to the driver process, which alone writes the store."""

import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, cast
from unittest.mock import patch

from memspan.errors import InputError, MemspanError
from memspan.sweep.config import Sweep
from memspan.sweep.local_executor import LocalExecutor
from memspan.sweep.plan import Plan, make_plan
from memspan.sweep.recorder import Recorder

_MAX_ATTEMPTS = 3  # an episode that crashes every worker must not be retried indefinitely
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _WorkItem:
    arm_index: int
    episode_indices: range


class _Worker:
    """Keeps its models loaded between work items. It calls the driver by returning from `resume_work`.

    The episodes run in a second thread, and any thread that calls the recorder blocks until the driver replies. So
    the driver needs no server of its own, and a lost worker shows as one failed call.
    """

    def __init__(self, sweep: Sweep, part_keys: list[list[str]], worker_count: int) -> None:
        self._sweep, self._part_keys, self._worker_count = sweep, part_keys, worker_count
        self._plan: Plan | None = None
        self._episode_thread, self._call_lock = ThreadPoolExecutor(1), threading.Lock()
        self._messages: SimpleQueue[tuple[str, Any] | Future[tuple[str, Any]]] = SimpleQueue()
        self._driver_results: SimpleQueue[Any] = SimpleQueue()

    def start_work(self, work_item: _WorkItem, tokens_used: float) -> tuple[str, Any]:
        self._episode_thread.submit(self._run_work_item, work_item, tokens_used).add_done_callback(self._messages.put)
        return self._wait_for_message()

    def resume_work(self, result: Any) -> tuple[str, Any]:
        self._driver_results.put(result)
        return self._wait_for_message()

    def call_driver(self, method: str, *arguments: Any) -> Any:
        with self._call_lock:
            self._messages.put((method, arguments))
            return self._driver_results.get()

    def _wait_for_message(self) -> tuple[str, Any]:
        """Return the next call to the recorder, or the outcome of the work item."""
        message = self._messages.get()
        return message.result() if isinstance(message, Future) else message

    def _run_work_item(self, work_item: _WorkItem, tokens_used: float) -> tuple[str, Any]:
        try:
            if self._plan is None:
                plan = make_plan(self._sweep)
                if _get_part_keys(plan) != self._part_keys:
                    raise MemspanError("a Ray worker sees other data, weights or precision than the driver does")
                self._plan, self._executor = plan, LocalExecutor(plan, cast(Recorder, _RemoteRecorder(self)))
            # All workers share one server, whereas each has its own copy of a local model.
            model = self._plan.arms[work_item.arm_index].model
            concurrency = max(model.default_concurrency // (self._worker_count if model.is_remote else 1), 1)
            self._executor.tokens_used = tokens_used
            self._executor.run_episodes(work_item.arm_index, work_item.episode_indices, concurrency)
        except MemspanError as error:
            return "stopped", error
        return "done", self._executor.tokens_used - tokens_used


class _RemoteRecorder:
    def __init__(self, worker: _Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Any:
        return partial(self._worker.call_driver, method)


def run_on_ray(plan: Plan, recorder: Recorder, tokens_used: float) -> float:
    """Return `tokens_used` with the tokens of `plan` added."""
    with _connect_to_ray(plan.sweep.ray_address) as ray:
        resources = ray.cluster_resources()
        worker_count = plan.sweep.workers or int(resources.get("GPU", 0)) or 2
        # Ray's own retries would repeat calls that were paid for; ours go through the journal.
        actor_class = ray.remote(
            num_cpus=_divide_resource(resources["CPU"], worker_count),
            num_gpus=_divide_resource(resources.get("GPU", 0), worker_count),
            max_restarts=0,
            max_task_retries=0,
        )(_Worker)
        create_worker = partial(actor_class.remote, plan.sweep, _get_part_keys(plan), worker_count)
        work_queue = deque(_split_work(plan, worker_count))
        idle_workers = [create_worker() for _ in range(worker_count)]
        failure_counts = Counter[_WorkItem]()
        calls_in_flight: dict[Any, tuple[Any, _WorkItem]] = {}
        fatal_error: MemspanError | None = None
        while calls_in_flight or (work_queue and not fatal_error):
            while idle_workers and work_queue and not fatal_error:
                worker, work_item = idle_workers.pop(), work_queue.popleft()
                calls_in_flight[worker.start_work.remote(work_item, tokens_used)] = worker, work_item
            for object_reference in ray.wait(list(calls_in_flight), timeout=_POLL_SECONDS)[0]:
                worker, work_item = calls_in_flight.pop(object_reference)
                try:
                    method, payload = ray.get(object_reference)
                except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                    failure_counts[work_item] += 1
                    if failure_counts[work_item] == _MAX_ATTEMPTS:
                        arm_name = plan.arms[work_item.arm_index].name
                        message = f"{_MAX_ATTEMPTS} workers died running {arm_name}; they may be out of memory"
                        raise MemspanError(message) from error
                    work_queue.appendleft(work_item)
                    idle_workers.append(create_worker())
                    continue
                if method == "stopped":
                    fatal_error = fatal_error or payload
                elif method == "done":
                    tokens_used += payload
                    idle_workers.append(worker)
                else:
                    calls_in_flight[worker.resume_work.remote(getattr(recorder, method)(*payload))] = worker, work_item
        if fatal_error:
            raise fatal_error
    return tokens_used


@contextmanager
def _connect_to_ray(address: str | None) -> Iterator[Any]:
    """By default Ray joins any cluster that it finds, listens on the network, and reports usage."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes it use the loopback address
    import ray

    if ray.is_initialized():
        raise InputError("Ray is already running in this process; shut it down, and give its address as ray_address")
    local_options = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    cluster_options = {"address": address} if address else local_options
    try:
        # With no dashboard, the API server only gathers usage statistics. Even when those are turned off it
        # queries cloud metadata services, and no option prevents that.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(**cluster_options, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot start or join Ray: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _split_work(plan: Plan, worker_count: int) -> Iterator[_WorkItem]:
    """Work items are large enough to batch, and small enough that every worker gets some."""
    for arm_index in plan.sort_arms_by_model():
        arm = plan.arms[arm_index]
        episode_indices = range(len(arm.episodes))
        item_size = min(max(len(episode_indices) // worker_count, 1), arm.model.default_concurrency)
        yield from (
            _WorkItem(arm_index, episode_indices[start : start + item_size]) for start in episode_indices[::item_size]
        )


def _divide_resource(total: float, worker_count: int) -> float:
    """Ray accepts whole numbers, or fractions that divide one device."""
    if total >= worker_count or not total:
        return total // worker_count
    return int(1000 / -(-worker_count // total)) / 1000


def _get_part_keys(plan: Plan) -> list[list[str]]:
    return [[part.key for part in arm.get_parts()] for arm in plan.arms]
