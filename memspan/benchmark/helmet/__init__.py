from memspan.benchmark.helmet.task import Helmet

__all__ = ["Helmet"]
