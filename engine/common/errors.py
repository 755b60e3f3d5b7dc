"""Errors whose message is written for the user."""

from stainline.engine.common.reason_codes import ReasonCode


class StainlineError(Exception):
    """Bad input or set-up. The message says what failed and, where it can, what to do."""

    code = ReasonCode.INVALID_INPUT
    """The reason code of the result, if this error fails an input."""


class MissingResolutionError(StainlineError):
    """The file has no plausible resolution, and none was given."""

    code = ReasonCode.MISSING_RESOLUTION


class DamagedRegionError(StainlineError):
    """One region of a slide cannot be read. Other regions may be intact."""


class NotAssessableError(StainlineError):
    """The input was read, but contains no data from which to compute a call."""

    def __init__(
        self,
        cause: str,
        action: str = "choose another block",
        code: ReasonCode = ReasonCode.NO_TISSUE,
    ) -> None:
        super().__init__(cause)
        self.action, self.code = action, code
