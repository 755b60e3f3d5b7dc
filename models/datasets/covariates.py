"""Clinical columns as model inputs: type inference, encoding and scaling."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from stainline.analysis.datasets.sample import count_classes
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import is_missing, normalise_label
from stainline.engine.inputs.clinical import (
    SEX_ALIASES,
    SIDE_ALIASES,
    ClinicalInput,
    encode_clinical_values,
    expand_alias,
    parse_number_or_nan,
)
from stainline.models.datasets.selection import TrainingCase
from stainline.models.heads.base import Head

MAX_CATEGORIES = 50


@dataclass(frozen=True)
class ClinicalScaling:
    """The affine map from the engine's encoding of a patient to a head's training inputs."""

    matrix: Floats
    offset: Floats

    def __call__(self, encoded: Floats) -> Floats:
        return encoded @ self.matrix.T + self.offset

    def fuse_into_head(self, head: Head) -> None:
        """Fuse this map into the input layer, so that `head` takes the engine's encoding."""
        weight, bias = head.get_input_parameters()
        image, clinical = weight.tensor_split([head.width - len(self.offset)], dim=1)
        matrix, offset = torch.from_numpy(self.matrix), torch.from_numpy(self.offset)
        head.set_input_parameters(
            torch.hstack([image, clinical @ matrix]), bias + clinical @ offset
        )


def fit_standardisation(
    inputs: Sequence[ClinicalInput], encoded: Floats, *, rms_norm: float
) -> ClinicalScaling:
    """Scale each column to mean 0 and equal variance; a missing value maps to the mean.

    The vector of all scaled columns has an RMS norm of `rms_norm`.
    """
    rows, offsets, start = [], [], 0
    for item in inputs:
        missing_flag_index = start + item.width - 1
        present = encoded[encoded[:, missing_flag_index] == 0].astype(np.float64)
        for column in range(start, missing_flag_index):
            values = present[:, column] if len(present) else np.zeros(1)
            gain = 1 / values.std() if np.ptp(values) else 0.0
            rows.append(np.zeros(encoded.shape[1]))
            rows[-1][[column, missing_flag_index]] = gain, gain * values.mean()
            offsets.append(-gain * values.mean())
        start = missing_flag_index + 1
    gain = rms_norm / np.sqrt(max(len(rows), 1))
    return ClinicalScaling(gain * np.reshape(rows, (len(rows), start)), gain * np.array(offsets))


def infer_clinical_input(column: str, cases: Sequence[TrainingCase]) -> ClinicalInput:
    """Infer the type of `column` from most of its cells. `encode_cases` rejects the others."""
    cells = [cell for case in cases if not is_missing(cell := case.clinical_values[column])]
    if not cells:
        raise StainlineError(f"no patient has a value for {column}")
    numbers = [x for x in map(parse_number_or_nan, cells) if np.isfinite(x)]
    # Two numbers are category codes: another lab may write 1 and 2 for 0 and 1.
    is_code = len({*numbers}) <= 2
    if 2 * len(numbers) >= len(cells) and not is_code:
        low, high = min(numbers), max(numbers)
        lower_limit = 2 * low - high if low < 0 else max(2 * low - high, 0)
        return ClinicalInput(column, (), lower_limit, 2 * high - low)
    if sum(bool(expand_alias(cell, SEX_ALIASES)) for cell in cells) >= 0.75 * len(cells):
        return ClinicalInput(column, tuple(SEX_ALIASES))
    if all(len(cell) > 1 or expand_alias(cell, SIDE_ALIASES) for cell in cells):
        cells = [expand_alias(cell, SIDE_ALIASES) or cell for cell in cells]
    categories = sorted(count_classes(cells), key=normalise_label)
    if len(categories) > MAX_CATEGORIES:
        raise StainlineError(
            f"{column} has {len(categories)} different values; the limit is {MAX_CATEGORIES}"
        )
    return ClinicalInput(column, tuple(categories))


def encode_cases(
    inputs: Sequence[ClinicalInput], cases: Sequence[TrainingCase], table_path: Path
) -> Floats:
    rows = []
    for case in cases:
        try:
            rows.append(encode_clinical_values(inputs, case.clinical_values))
        except StainlineError as error:
            raise StainlineError(
                f"{table_path}, patient {case.patient}: {error}. Correct the cell, or use --map"
            ) from error
    return np.stack(rows)
