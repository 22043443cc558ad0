from memspan.benchmark.history.task import History

__all__ = ["History"]
