"""Keeps other libraries' advice off the screen. What matters is said in findings."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def drop_casting_notice() -> None:
    """bitsandbytes logs one for every 8-bit matrix product whose input isn't float16: hundreds for each token."""
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return "inputs will be cast" not in str(record.msg)


@contextmanager
def quiet_libraries(wanted: bool = True) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("transformers", "bitsandbytes", "huggingface_hub") if wanted]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            if wanted:
                warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
