"""The task of an imported head, from its file and the options of `export`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import ModelName
from stainline.engine.common.tables import normalise_label
from stainline.engine.features.feature_file import read_features
from stainline.engine.inputs.label_polarity import detect_label_inversion
from stainline.models.heads.task import PredictionTask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeadLabels:
    """What the file of an imported head may not state."""

    target: str | None = None
    classes: tuple[str, ...] = ()
    """In the order of the head's outputs."""
    positive: str | None = None
    trained_on: Path | None = None
    """A feature file of the kind that the head was trained on."""

    def build_task(self, path: Path, model: ModelName, width: int, outputs: int) -> PredictionTask:
        """Return a task without a threshold, for a head with `outputs` logits.

        A single logit is that of the positive class, which then comes first.
        """
        target, classes, class_count = self.target, self.classes, max(outputs, 2)
        if not (target and target.strip()) or len(classes) != class_count:
            raise StainlineError(
                f"{path} has {class_count} classes, and does not name them; give --target, and "
                "--class once for each class, in the order of the head's outputs"
            )
        if len({*map(normalise_label, classes)} - {""}) < class_count:
            raise StainlineError(f"the classes of {path} need distinct names: {classes}")
        positive = self._select_positive(path, target, classes)
        if outputs == 1:
            classes = tuple(sorted(classes, key=lambda name: name != positive))
        space = self._read_space(path, width)
        log.warning("The %s heads come with no threshold, so they never rule out", target)
        return PredictionTask(target, classes, positive, space, None, "none", model)

    def _select_positive(self, path: Path, target: str, classes: Sequence[str]) -> str:
        if self.positive:
            matches = [c for c in classes if normalise_label(c) == normalise_label(self.positive)]
        else:
            matches = [c for c in classes if not detect_label_inversion(target, classes, c)]
        if len(matches) != 1:
            raise StainlineError(
                f"give --positive the class of {path} that must not be missed: one of "
                + ", ".join(classes)
            )
        return matches[0]

    def _read_space(self, path: Path, width: int) -> FeatureSpace | None:
        if not self.trained_on:
            return None
        try:
            space = read_features(self.trained_on).space
        except StainlineError as error:
            raise StainlineError(f"{self.trained_on}: {error}") from error
        if not space.encoder_digest:
            raise StainlineError(
                f"{self.trained_on} does not name its encoder; give --encoder, not --trained-on"
            )
        if space.width != width:
            raise StainlineError(
                f"{path} takes {width} features for each tile, and {self.trained_on} has "
                f"{space.width}"
            )
        return space


NO_LABELS = HeadLabels()
