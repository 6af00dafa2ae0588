"""The length that a learning rate scheduler was made for."""

from typing import Any

from paceline.torch_private import scheduler_milestones, scheduler_parts

LENGTHS = ("total_steps", "T_max", "total_iters")  # as torch's schedulers name theirs


def lengths(scheduler: Any) -> dict[str, Any]:
    """Those of a scheduler, or of its state dict. One inside it has a key such as "1.T_max"."""
    own = scheduler if isinstance(scheduler, dict) else vars(scheduler)
    found = {name: own[name] for name in LENGTHS if name in own}
    for number, part in enumerate(scheduler_parts(own)):
        found |= {f"{number}.{name}": length for name, length in lengths(part).items()}
    return found


def last_step(scheduler: Any) -> int | None:
    """After how many calls the schedule turns back or raises, if it does.

    One with `total_iters` stays at its last rate, so it may be a warm-up and has no end.
    """
    own = lengths([scheduler, *scheduler_parts(scheduler)][-1])
    length = own.get("total_steps") or own.get("T_max")
    return int(length + [0, *scheduler_milestones(scheduler)][-1]) if length else None
