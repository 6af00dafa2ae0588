"""What `verify` asks of one start of the script."""

from collections.abc import Sequence
from dataclasses import dataclass

RECORDER = "paceline.rerun.verify.recorder:VerifyRecorder"


@dataclass(frozen=True)
class Task:
    stop: int  # it saves and exits when so many steps are finished
    other_workers: bool = False
    resumes: Sequence[int] = ()  # the steps at which other starts resume
    reread: bool = False  # whether to read a batch twice at the end
