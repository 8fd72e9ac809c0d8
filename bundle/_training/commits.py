"""What is told of a step once it is durable."""

import logging
from dataclasses import dataclass

LOG = logging.getLogger("bundle")


@dataclass(frozen=True)
class Commit:
    step: int
    path: str
    nbytes: int
    blocked_seconds: float
    write_seconds: float

    def log(self) -> None:
        text = "saved step %d to %s: %d bytes, blocked for %.3f s, written in %.3f s"
        LOG.info(text, self.step, self.path, self.nbytes, self.blocked_seconds, self.write_seconds)
