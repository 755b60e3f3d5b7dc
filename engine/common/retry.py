"""The retry policy: each reason code is retried at most once, by one layer.

A code that is not in `RETRY_POLICY` is final. Nested layers pass each other's failures through,
so a slide that crashes the decoder ends two workers, in a batch, on Ray and in the service.

Two mechanisms are not retries of a result. The service requeues a job that was running when the
service itself was killed, until `service.queue.MAX_TRIES`. A rerun of a batch scores every failed
input again.
"""

from enum import Enum, auto

from stainline.engine.common.reason_codes import ReasonCode


class RetryLayer(Enum):
    SCORER = auto()
    """`Scorer` reruns the input alone, because any input in a worker may have ended it."""
    CLUSTER = auto()
    """`ClusterExecutor` reruns the job alone, on any node, after the other jobs."""
    SERVICE = auto()
    """The service reruns the job, because a network share may have recovered. A batch does not."""


RETRY_POLICY = {
    ReasonCode.WORKER_LOST: RetryLayer.SCORER,
    ReasonCode.NODE_LOST: RetryLayer.CLUSTER,
    ReasonCode.INVALID_INPUT: RetryLayer.SERVICE,
    ReasonCode.INTERNAL_ERROR: RetryLayer.SERVICE,
}
