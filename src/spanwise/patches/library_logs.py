"""Keeps other libraries' advice off the screen. What matters is said in findings."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def silenced() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("transformers", "bitsandbytes", "huggingface_hub")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def without_casting_notice() -> Iterator[None]:
    """bitsandbytes logs one for every 8-bit matrix product whose input isn't float16: hundreds for each token."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "inputs will be cast" not in str(record.msg)

    logger = logging.getLogger("bitsandbytes.autograd._functions")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
