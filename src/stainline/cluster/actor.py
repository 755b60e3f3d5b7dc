"""The Ray actor that holds a loaded `Scorer` on one node."""

import threading
from collections.abc import Sequence
from pathlib import Path

from stainline import __version__
from stainline.engine.common.errors import StainlineError
from stainline.engine.scoring.config import ScoringConfig
from stainline.engine.scoring.job import Job, JobOutcome
from stainline.engine.scoring.scorer import Scorer
from stainline.engine.scoring.scorer_info import ScorerInfo

type NodeSettings = dict[str, object]


class ScorerActor:
    """Loads on its first call, because Ray does not restart an actor whose constructor fails."""

    def __init__(self, version: str, bundle: Path, config: ScoringConfig) -> None:
        self._version, self._bundle, self._config = version, bundle, config
        self._scorer: Scorer | None = None
        self._load_lock = threading.Lock()

    def load_scorer(self) -> ScorerInfo:
        return self._get_scorer().info

    def run_job(self, job: Job, expected: NodeSettings, shared_paths: Sequence[Path]) -> JobOutcome:
        """Verify the settings for every job, because Ray may have restarted this actor."""
        scorer = self._get_scorer()
        require_same_settings(get_node_settings(scorer.info), expected)
        for path in shared_paths:
            if not path.exists():
                raise StainlineError(
                    f"it cannot see {path}; every node needs the inputs and the output "
                    "directory at the same paths"
                )
        return job.run(scorer)

    def _get_scorer(self) -> Scorer:
        if __version__ != self._version:
            raise StainlineError(
                f"it has Stainline {__version__}, and this command is {self._version}; "
                "install the same version on every node"
            )
        with self._load_lock:
            self._scorer = self._scorer or Scorer(self._bundle, self._config)
            return self._scorer


def get_node_settings(info: ScorerInfo) -> NodeSettings:
    """Return the settings that all nodes must share. GPU models may differ."""
    return {
        "bundle": info.digest,
        "device": info.device.partition(":")[0],
        "backend": info.backend,
        "decoder": info.decoder,
        "precision": info.precision,
    }


def require_same_settings(actual: NodeSettings, expected: NodeSettings) -> None:
    for name, value in expected.items():
        if actual.get(name) != value:
            fix = "copy it to every node" if name == "bundle" else f"choose one with --{name}"
            raise StainlineError(
                f"its {name} is {actual.get(name)}, and this run's is {value}; {fix}"
            )
