"""What checkpoint.json holds. After `read_index`, every key is there."""

from typing import Any, TypedDict

from paceline.store.migrate import FORMAT


class RunIndex(TypedDict):
    """Where the run is, and all that it remembers beside the user's state."""

    step: int  # so many steps are finished
    samples: int  # that those steps held
    epochs: int  # that they touched
    stopped: bool  # whether the run has stopped itself
    reason: str | None
    settings: dict[str, Any]  # the overrides in force
    knobs: dict[str, Any]  # the default of each
    rules: dict[str, Any]  # what each rule remembers
    clock: dict[str, Any]
    stream: list[Any]  # the lengths of a stream's epochs so far
    schedules: dict[str, Any]  # how far each schedule is stretched
    snapshot: bool  # whether `keep` spares it, even with no name
    aliases: dict[str, list[Any]]  # the slot and the step behind "best", "best-2" and so on
    logged: int | None  # the last step in the metrics
    not_finite_since: int | None  # the step since which the weights, or a value, are not finite
    metrics: dict[str, float]  # the last value of each


class StateIndex(TypedDict):
    """What is known of one rank's state beside its values."""

    entries: list[str]
    kept: list[str]  # the places that still hold the object that the script put there
    script: dict[str, Any]  # the hyperparameters that the run began with
    classes: dict[str, str]  # of optimizers and schedulers
    parameters: dict[str, list[str]]  # the names of each optimizer's, in its order
    changed: str | None  # the first change that the loop has made to the state's form
    flags: dict[str, bool]  # the modes and `requires_grad` that the loop has switched
    gradients: list[str]  # the parameters that had one
    accumulated: list[str]  # those whose gradient is saved, as they had no update in the last step


class RanksIndex(TypedDict):
    """Which rank holds what."""

    ranks: int
    parts: list[int]  # by rank, its part of the model
    weights: list[int]  # by rank, the lowest rank with the same parameters
    differing: dict[str, str]  # the entries that differ between "replicas", or only "parts"


class Index(RunIndex, StateIndex, RanksIndex):
    """The whole file. Its `StateIndex` is that of rank 0."""

    format: int
    finite: bool  # whether the weights are, on every rank
    by_rank: list[dict[str, Any]]  # for some `ranks`, the keys of their `index` that differ
    serial: int  # counts the run's saves
    names: list[str]  # of the snapshots that this save is
    files: dict[str, int]  # the CRC-32 of each
    crc32: int  # of the index itself, as it is stored


def blank() -> Index:
    """That of a run before its first step, with an empty state."""
    return Index(
        format=FORMAT, step=0, samples=0, epochs=0, stopped=False, reason=None, settings={},
        knobs={}, rules={}, clock={}, stream=[], schedules={}, snapshot=False, aliases={},
        logged=None, metrics={}, entries=[], kept=[], script={}, classes={}, parameters={},
        changed=None, flags={}, gradients=[], ranks=1, parts=[0], weights=[0], differing={},
        finite=True, by_rank=[], serial=0, names=[], files={}, crc32=0,
        not_finite_since=None, accumulated=[],
    )  # fmt: skip
