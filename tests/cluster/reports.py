from ds4serve.cluster.meters import Latencies
from ds4serve.cluster.report import Report
from ds4serve.engine.stats import EngineInfo, Stats


def report(replica="0", *, failure=None, latencies=None, **stats):
    info = EngineInfo("cpu", "CPU", context=100, vocab_size=300, batched_session=8, plan_lines=())
    return Report(replica, info, failure, Stats(**stats), latencies or Latencies(), 0.0)
