"""What a scorer has loaded, and where it runs."""

from dataclasses import dataclass, field
from pathlib import Path

from stainline.engine.bundle.manifest import Manifest
from stainline.engine.common.errors import StainlineError
from stainline.engine.inference.chowder import ChowderNetworks
from stainline.engine.scoring.config import ScoringConfig


@dataclass(frozen=True)
class ScorerInfo:
    path: Path
    manifest: Manifest
    digest: str
    config: ScoringConfig
    """The requested options. The fields below are what `auto` and None resolved to."""
    device: str
    backend: str
    decoder: str
    precision: str | None
    """None for a bundle without an encoder."""
    workers: int
    gpu_error: str = field(default="", compare=False)
    """Set if `--device auto` fell back to the CPU."""

    @property
    def has_whole_bag_heads(self) -> bool:
        return any(target.pooling == "whole-bag" for target in self.manifest.targets)

    def require_heads(self) -> None:
        if not self.manifest.targets:
            raise StainlineError(f"{self.path} has no heads; export it with --heads")

    def require_encoder(self) -> None:
        if not self.manifest.encoder:
            raise StainlineError(
                f"{self.path} has no encoder, so it only scores feature files; "
                "export it with --encoder"
            )

    def load_slide_networks(self) -> dict[str, ChowderNetworks | None]:
        """Return the `networks` argument of `decide_case`."""
        return {t.name: ChowderNetworks.from_target(t, self.path) for t in self.manifest.targets}

    def __str__(self) -> str:
        precision = f" at {self.precision}" if self.precision else ""
        return f"{self.device} with {self.workers} workers: {self.backend}{precision}"
