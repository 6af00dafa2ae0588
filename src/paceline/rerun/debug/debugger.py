"""`debug --pdb`: Python's debugger, in the user's own loop."""

import inspect
import pdb
from types import FrameType

from paceline.rerun.observe import outwards


class _AtLoop(pdb.Pdb):
    """It makes its first stop in one frame, and none on the way back to that."""

    loop: FrameType | None = None

    def stop_here(self, frame: FrameType) -> bool:
        if self.loop not in (None, frame):
            return False
        self.loop = None
        return super().stop_here(frame)


def stop_in_loop(asking: FrameType) -> None:
    """At the first line of its body. What asks for the step may be a generator, such as tqdm's."""
    loop = next(f for f in outwards(asking) if not f.f_code.co_flags & inspect.CO_GENERATOR)
    debugger = _AtLoop()
    debugger.loop = loop
    debugger.set_trace(loop)
