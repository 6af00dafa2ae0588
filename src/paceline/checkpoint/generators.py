"""The random generators of NumPy, Python and torch, as plain data."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

KINDS = {
    np.random.Generator: "numpy",
    np.random.RandomState: "numpy legacy",
    random.Random: "python",
    torch.Generator: "torch",
}
_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def state_of(generator: Any) -> dict[str, Any]:
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        # `spawn` goes by the seed sequence, which counts its children.
        return {"bits": bits.state, "seeds": getattr(bits.seed_seq, "state", None)}
    if isinstance(generator, np.random.RandomState):
        return {"bits": generator.get_state(legacy=False)}
    if isinstance(generator, random.Random):
        return {"bits": generator.getstate()}
    return {"bits": generator.get_state(), "device": generator.device.type}


def set_state(generator: Any, state: dict[str, Any]) -> None:
    if isinstance(generator, np.random.Generator):
        seeds = state["seeds"] and np.random.SeedSequence(**state["seeds"])
        generator.bit_generator.__setstate__((state["bits"], seeds))  # type: ignore[attr-defined]
    elif isinstance(generator, random.Random):
        generator.setstate(state["bits"])
    else:
        generator.set_state(state["bits"])


def can_be_made(state: dict[str, Any]) -> bool:
    """Whether it is not of some other library's algorithm."""
    return not isinstance(state["bits"], dict) or state["bits"]["bit_generator"] in _ALGORITHMS


def made(kind: str, state: dict[str, Any], device_for: Callable[[str], torch.device]) -> Any:
    """A new generator of one of the `KINDS`, in this state."""
    generator: Any
    if kind == "torch":
        generator = torch.Generator(device_for(state["device"]))
    elif kind == "python":
        generator = random.Random()
    else:
        algorithms = {name: getattr(np.random, name) for name in _ALGORITHMS}
        bits = algorithms[state["bits"]["bit_generator"]]()
        generator = np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)
    set_state(generator, state)
    return generator
