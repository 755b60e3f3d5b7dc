"""The QC result of one input."""

from typing import Literal

import msgspec

from stainline.engine.common.reason_codes import ReasonCode

QcCheckName = Literal["stain", "focus", "tissue", "tumour", "features"]
QcAction = Literal["rescan", "choose another block", "scan an H&E section", "do the usual test"]


class QcFinding(msgspec.Struct, frozen=True):
    check: QcCheckName
    state: Literal["passed", "failed", "not checked"]
    detail: str
    action: QcAction | None = None
    """Set if it failed."""
    other_stain: bool = False
    """Set on a failed stain check if the slide is clearly another stain, not a poor H&E."""

    @property
    def reason_code(self) -> ReasonCode:
        """The code of a result for which this is the first failed check."""
        if self.other_stain:
            return ReasonCode.EXCLUDED_OTHER_STAIN
        return ReasonCode(f"qc-{self.check}")


class QcResult(msgspec.Struct, frozen=True):
    """A figure is None if the input lacks the data, as another tool's feature file does."""

    findings: list[QcFinding]
    """One for each check. The first that failed is the likeliest cause of any others."""
    tissue_mm2: float
    tumour_mm2: float | None = None
    blurred_share: float | None = None
    """The fraction of tissue tiles, including tiles that the edge rule dropped."""
    low_laplacian_share: float | None = None
    """The fraction of scored tiles with a Laplacian variance under 80, as in Niehues et al."""
    pen_mm2: float | None = None
    fold_mm2: float | None = None
    sharpness: float | None = None
    """The median over the tissue's tiles, blurred or not."""
    density_rgb: tuple[float, float, float] | None = None
    """The median optical density over the same tiles, before stain normalisation."""

    @property
    def failure(self) -> QcFinding | None:
        return next((finding for finding in self.findings if finding.state == "failed"), None)
