"""What a replica tells the gateway, besides tokens."""

from dataclasses import dataclass

from ds4serve.cluster.meters import Latencies
from ds4serve.engine.stats import EngineInfo, Stats


@dataclass(frozen=True)
class Refusal:
    """The answer to a request that the engine won't take."""

    reason: str
    replica_failed: bool = False  # otherwise the request is at fault


@dataclass(frozen=True)
class Report:
    """A replica's state at one moment."""

    replica: str  # its rank, which a replacement inherits
    info: EngineInfo
    failure: str | None  # why it is unhealthy
    stats: Stats
    latencies: Latencies
    tokens_per_second: float
