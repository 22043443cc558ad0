from memspan.benchmark.ruler.task import Ruler

__all__ = ["Ruler"]
