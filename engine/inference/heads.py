"""From features to probabilities. A graph runs on each tile, and `pooling` combines them.

A `whole-bag` head instead takes all the tiles at once.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import ModelName
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.inference.bag_graph import BagGraph
from stainline.engine.inference.chowder import ChowderNetworks
from stainline.engine.inference.pooling import (
    Bag,
    TileScores,
    build_extremes_bag,
    build_weighted_bag,
    softmax,
)
from stainline.engine.inference.runners import Runner, Runtime
from stainline.engine.inference.transformer import (
    BlockMapper,
    TransformerEnsemble,
    concatenate_blocks,
)
from stainline.engine.inputs import clinical

MAX_WHOLE_BAG_TILES = 200_000
"""A transformer's time grows with the square of the tile count."""

_BLOCK_TILE_COUNT = 256

type Heartbeat = Callable[[], None]


@dataclass(frozen=True)
class Head:
    """One target's ensemble."""

    target: Target
    runner: Runner | None
    networks: ChowderNetworks | None = None
    bag_model: TransformerEnsemble | BagGraph | None = None
    """Set for a `whole-bag` head, instead of `runner`."""

    def __call__(
        self,
        features: Floats,
        pool: ThreadPool,
        values: clinical.ClinicalValues | None = None,
        heartbeat: Heartbeat = lambda: None,
    ) -> tuple[Bag, TileScores]:
        """A `whole-bag` head calls `heartbeat` after each block of its work."""
        positive = self.target.positive_index
        logits: Floats
        if model := self.bag_model:
            bag, weights = self.compute_whole_bag(features, pool, heartbeat)
            logits = concatenate_blocks(
                lambda rows: model.compute_tile_logits(features[rows]),
                len(features),
                _create_block_mapper(pool, heartbeat),
            ).astype(np.float64)
            self._require_finite(logits)
        else:
            attention, logits = self.compute_tile_outputs(features, pool, values)
            if self.networks:
                bag = build_extremes_bag(self.networks, attention, logits)
                weights = self.networks.compute_attributions(logits, positive)
                logits = self.networks.compute_tile_logits(logits)
            else:
                bag = build_weighted_bag(self.target.pooling, attention, logits)
                branch = attention[..., positive] if attention.ndim == 3 else attention
                weights = softmax(branch, axis=0).mean(axis=1)
        return bag, TileScores(weights, softmax(logits, axis=2)[..., positive].mean(axis=1))

    def compute_whole_bag(
        self, features: Floats, pool: ThreadPool, heartbeat: Heartbeat
    ) -> tuple[Bag, Floats]:
        """Return the bag of a `whole-bag` head, and each tile's attention, which sums to 1."""
        assert self.bag_model
        if len(features) > MAX_WHOLE_BAG_TILES:
            raise StainlineError(
                f"the bag has {len(features):,} tiles; the limit of the {self.target.name} "
                f"{self.target.model} heads is {MAX_WHOLE_BAG_TILES:,}"
            )
        map_blocks = _create_block_mapper(pool, heartbeat)
        logits, attention = self.bag_model.compute_bag_outputs(features, map_blocks)
        self._require_finite(logits, attention)
        bag = Bag([math.log(len(features))] * len(logits), logits.tolist(), "whole-bag")
        attention = attention.astype(np.float64) + 1e-300  # The sum must not be 0.
        return bag, attention / attention.sum()

    def compute_tile_outputs(
        self, features: Floats, pool: ThreadPool, values: clinical.ClinicalValues | None = None
    ) -> tuple[Floats, Floats]:
        """Return attention, (tiles, folds), and the tiles' logits, or Chowder's tile scores.

        With an attention branch for each class, the attention is (tiles, folds, classes).
        """
        target, runner = self.target, self.runner
        assert runner
        patient = clinical.encode_clinical_values(target.clinical, values)

        def run_block(start: int) -> Sequence[Floats]:
            block = features[start : start + _BLOCK_TILE_COUNT]
            return runner(build_head_input(target.model, block, patient))

        block_outputs = pool.map(run_block, range(0, len(features), _BLOCK_TILE_COUNT))
        outputs = [np.concatenate(o, dtype=np.float64) for o in zip(*block_outputs, strict=True)]
        self._require_finite(*outputs)
        attention = outputs[0] if target.pooling == "attention" else np.zeros(outputs[-1].shape[:2])
        return attention, outputs[-1]

    def _require_finite(self, *outputs: Floats) -> None:
        if not all(np.isfinite(output).all() for output in outputs):
            raise StainlineError(f"the {self.target.name} heads gave a non-finite value")


def _create_block_mapper(pool: ThreadPool, heartbeat: Heartbeat) -> BlockMapper:
    def map_blocks(function: Callable[[slice], Floats], rows: Iterable[slice]) -> Iterator[Floats]:
        for result in pool.map(function, rows):
            heartbeat()
            yield result

    return map_blocks


def build_head_input(model: ModelName, features: Floats, clinical_vector: Floats) -> Floats:
    """Return each tile's features followed by `clinical_vector`, in float32."""
    image = features[:, :0] if model == "clinical-only" else features
    return np.hstack([image, np.tile(clinical_vector, (len(image), 1))], dtype=np.float32)


def load_heads(bundle: Bundle, runtime: Runtime, pool: ThreadPool) -> list[Head]:
    """Always float32: BatchNorm variances below its epsilon magnify any rounding."""
    heads, answers = [], bundle.known_answers
    for index, target in enumerate(bundle.manifest.targets):
        head = _load_head(target, bundle, runtime)
        bag, _ = head(answers["bag"], pool, clinical.make_example_values(target.clinical))
        # Compare logits, because saturated probabilities would hide a fault.
        if not np.allclose(bag.logits, answers[f"logits_{index}"], rtol=1e-3, atol=1e-3):
            raise StainlineError(f"the {target.name} heads miss the bundle's known answers")
        heads.append(head)
    return heads


def _load_head(target: Target, bundle: Bundle, runtime: Runtime) -> Head:
    if not target.graph:
        assert target.weights
        return Head(target, None, bag_model=TransformerEnsemble(bundle.path / target.weights))
    runner = runtime.load_graph(bundle.path / target.graph, "fp32")
    if target.pooling == "whole-bag":
        return Head(target, None, bag_model=BagGraph(runner, target.has_batch_axis))
    return Head(target, runner, ChowderNetworks.from_target(target, bundle.path))


def merge_bags(bags: Sequence[Bag], networks: ChowderNetworks | None = None) -> Bag:
    """Return exactly the bag of all the tiles of `bags`. Chowder's bags need `networks`."""
    assert bags[0].pooling != "whole-bag"
    log_weights = np.array([bag.log_weight for bag in bags])
    if bags[0].pooling != "extremes":
        logits = np.array([bag.logits for bag in bags])
        return build_weighted_bag(bags[0].pooling, log_weights, logits)
    assert networks
    return build_extremes_bag(networks, log_weights, np.concatenate([bag.extremes for bag in bags]))
