"""The scoring options, as one object that is passed to the worker, Ray or the service."""

import threading
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Self, get_args

from stainline.engine.common.choices import BackendName, DecoderName
from stainline.engine.common.device import DeviceSpec, parse_device
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.resolution import PLAUSIBLE_MPP_RANGE, is_plausible_mpp
from stainline.engine.common.worker_process import DEFAULT_STALL_TIMEOUT_S

if TYPE_CHECKING:
    from stainline.engine.gpu.runner import GpuBackend


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """Each field is the `score` option of the same name. Raises `StainlineError` if invalid."""

    device: str = "auto"
    precision: str = "auto"
    backend: "str | GpuBackend" = "auto"
    """Benchmarks and tests may give an object in place of a name."""
    decoder: str = "auto"
    mpp: float | None = None
    """For slides whose file has no plausible resolution."""
    workers: int | None = None
    """None uses every core."""
    qc: bool = True
    tumour_only: bool = False
    tumour_confirmed: bool = False
    """The user states that every input has tumour."""
    triage: bool = False
    stall_timeout_s: float = DEFAULT_STALL_TIMEOUT_S
    """`--patience`: an input fails after this long without progress."""
    is_restart: bool = field(default=False, compare=False)
    """Set by `Scorer` after a lost worker. `auto` then omits cuCIM, whose GPU batches can hang."""

    def __post_init__(self) -> None:
        parse_device(self.device, self.workers)
        for option, choices in (("backend", BackendName), ("decoder", DecoderName)):
            value, names = getattr(self, option), ("auto", *get_args(choices))
            if isinstance(value, str) and value not in names:
                raise StainlineError(f"unknown {option} {value!r}; use {', '.join(names)}")
        if not isinstance(self.mpp, Real | None):
            raise StainlineError(f"mpp must be a number, not {self.mpp!r}")
        if self.mpp is not None and not is_plausible_mpp(self.mpp):
            low, high = PLAUSIBLE_MPP_RANGE
            raise StainlineError(
                f"--mpp {self.mpp:g} is implausible; scans have {low:g} to {high:g} um/px"
            )
        if not 0 < self.stall_timeout_s <= threading.TIMEOUT_MAX:
            raise StainlineError(
                f"patience must be a positive number of seconds, not {self.stall_timeout_s}"
            )
        if not isinstance(self.tumour_confirmed, bool):  # The text "no" is true in Python.
            raise TypeError(
                f"tumour_confirmed must be True or False, not {self.tumour_confirmed!r}"
            )

    @property
    def requested_device(self) -> DeviceSpec:
        return parse_device(self.device, self.workers)

    def apply_options(self, **options: Any) -> Self:
        """Return a copy with `options`, which are named as on the command line."""
        if "patience" in options:
            options["stall_timeout_s"] = options.pop("patience")
        return replace(self, **options)


DEFAULT_CONFIG = ScoringConfig()
