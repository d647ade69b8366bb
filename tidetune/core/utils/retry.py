"""Retry with exponential backoff during a service outage."""

import logging
from collections.abc import Callable

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from tidetune.core.errors import UnavailableError

RETRY_TIMEOUT_SECONDS = 300
logger = logging.getLogger(__name__)


def call_with_retry[Result](
    action: Callable[[], Result], timeout: float = RETRY_TIMEOUT_SECONDS
) -> Result:
    """Retry `action`, which must be idempotent, on UnavailableError for `timeout` seconds."""
    return Retrying(
        retry=retry_if_exception_type(UnavailableError),
        stop=stop_after_delay(timeout),
        wait=wait_exponential(multiplier=0.2, max=3),
        before_sleep=lambda state: logger.warning(
            "%s Retrying for up to %d s.", state.outcome and state.outcome.exception(), timeout
        ),
        reraise=True,
    )(action)
