"""The likely cause of a difference, and its remedy."""

from typing import NamedTuple

from paceline.rerun.records import Record, changed
from paceline.rerun.verify.compare import Difference, stretch_ends


class Cause(NamedTuple):
    text: str
    remedy: str


_GLOBAL_DRAWS = (
    "Draw from torch.rand, np.random or random themselves, which are seeded for every sample, or "
    "keep the generator as an attribute of the dataset or transform, where it is seeded too."
)
_DATA_GENERATOR = Cause(
    "The dataset or transform draws from a generator of its own that the run cannot seed, such as "
    "a module-level one, or keeps a counter: reading the same batch twice gives two results.",
    _GLOBAL_DRAWS,
)
_IN_STATE = (
    "Put it in the Run's state. A scheduler, a scaler or another object with state_dict goes in "
    'as it is. A number goes in a dict: make totals = {"loss": 0.0}, pass it as '
    'state["totals"], and update totals["loss"] in the loop.'
)


def of_repeat(first: Difference, again: Record) -> Cause:
    """Why two unbroken runs differ."""
    if first.kind == "start":
        return Cause(
            "An unseeded initialisation. The run seeds every step, but the state is made before "
            "the run starts.",
            "Call torch.manual_seed(0) before making the model, and seed NumPy and random too if "
            "they are used there.",
        )
    if first.kind == "indices":
        return Cause(
            "The plan is not the same at each start: its seed, its sampler or a split is unseeded.",
            "Give Plan a fixed seed, and split the data with paceline.holdout or a seeded "
            "generator.",
        )
    if first.kind == "batch" and again.end["rereads"]:
        return Cause(
            f"{_DATA_GENERATOR.text} A stream that seeds its shuffle from the clock does so too.",
            f"{_GLOBAL_DRAWS} Shuffle a stream with Stream(shuffle=1000).",
        )
    if first.kind == "batch":
        return Cause(
            "The data is not the same at each start: it is made or split with unseeded random "
            "numbers, or its order comes from a set or a folder's listing.",
            "Seed torch, NumPy and random before making the data, and sort files and vocabularies.",
        )
    unseeded = Cause(
        "The loop uses something unseeded that is not in the state, such as a generator of its "
        "own, a second model or the clock.",
        "Draw from torch.rand, np.random or random themselves, which are seeded for every step, "
        "and seed whatever is made before the loop.",
    )
    if not again.end["gpu"]:
        return unseeded
    return Cause(
        f"Non-deterministic GPU kernels. Otherwise: {unseeded.text}",
        "Call torch.use_deterministic_algorithms(True), set CUBLAS_WORKSPACE_CONFIG=:4096:8, and "
        f"leave torch.backends.cudnn.benchmark off. {unseeded.remedy}",
    )


def of_workers(first: Difference, again: Record) -> Cause:
    """Why the number of workers matters, in a script that repeats otherwise."""
    if again.end["rereads"]:
        return _DATA_GENERATOR
    if first.kind in ("indices", "batch"):
        return Cause(
            "The loop changes an attribute of the dataset or transform, and workers keep the copy "
            "that they started with. Otherwise the data depends on which worker reads it.",
            "Call run.reload_data() after each change, and make the change again after a resume. "
            "Or give Plan a function from the epoch to the dataset, which needs neither.",
        )
    return Cause(
        "The training batches are the same, so either the data of an evaluation depends on the "
        "workers, or the dataset or transform changes something that the loop reads, which a "
        "worker does only to its own copy.",
        f"Return such values as part of the sample. {_GLOBAL_DRAWS}",
    )


def of_never_resuming(unbroken: Record, again: Record) -> Cause | None:
    """Why the same command, given once more, would not go on from a checkpoint."""
    if (if_exists := unbroken.start["if_exists"]) != "resume":
        effect = "starts from step 0" if if_exists == "restart" else "fails"
        return Cause(
            f'Its Run has if_exists="{if_exists}", so after a kill the same command {effect}.',
            "Leave if_exists, or --restart, out of the command that is to resume, and verify that.",
        )
    if unbroken.start["path"] != again.start["path"]:
        return Cause(
            f"Its Run has another folder at each start: {unbroken.start['path']}, and then "
            f"{again.start['path']}.",
            "Give it the same folder each time, as by an argument.",
        )
    return None


def of_resume(first: Difference, unbroken: Record, again: Record, resumed: Record) -> Cause:
    """Why a resumed run differs, in a script that repeats otherwise."""
    if first.kind == "logged" and first.step + 1 == max(resumed.starts):
        return Cause(
            "The script logs before its loop, and after a resume that goes into the row of the "
            "last finished step.",
            "Put that code under `if run.next_step == 0:`.",
        )
    resumes = [step for step in resumed.starts if 0 < step <= first.step]
    if not resumes:
        return of_repeat(first, again)
    if first.kind == "variable":
        return Cause(
            f"The loop changes {first.name}, which is left out of the state, so a resume starts it "
            "afresh. The training is the same, but what it had gathered is lost.",
            "Put it in the Run's state: a model or another object with state_dict as it is, and "
            "tensors in a dict.",
        )
    if first.kind in ("indices", "batch"):
        if again.end.get("rereads"):
            return _DATA_GENERATOR
        return Cause(
            "The loop has changed the dataset or transform, and a resume makes it anew. Otherwise "
            "the data is a stream that does not repeat an epoch when it is opened again.",
            "Give Plan a function from the epoch to the dataset, or make the change again from "
            "run.next_step before the loop. Seed a stream's order from its epoch alone.",
        )
    at = resumes[-1]
    saved, loaded = unbroken.steps[at - 1, 0]["state"], resumed.starts[at]["state"]
    if saved.get(first.name) != loaded.get(first.name):
        return Cause(
            f"{first.name} was already wrong when the loop began at step {at}. Either "
            "load_state_dict does not restore it, or the script changes it before the loop.",
            "Make load_state_dict restore all that state_dict gives, and set first values before "
            "the `with` block.",
        )
    around = [[unbroken.steps[s, 0]["gradients"] for s in (step - 1, step)] for step in resumes]
    if first.kind != "ending" and any("used" in a and "carried" in b for a, b in around):
        return Cause(
            "Gradients are carried across steps: backward() adds to those that an update has "
            "already used, and a checkpoint does not hold those.",
            "Call optimizer.zero_grad() before each backward pass that follows an update.",
        )
    text = "Something that the loop carries from step to step is left out of the state, such as "
    text += "a running total, a scheduler or a generator, so a resume starts it afresh."
    if lost := _lost_variables(at, unbroken, again, resumed):
        text += f" These variables were not restored at step {at}: {', '.join(lost[:8])}."
    if not stretch_ends(unbroken):
        return Cause(text, _IN_STATE)
    return Cause(
        f"{text} Or the code between two calls of run.take changes the state: stretches count "
        "from where a resume starts.",
        f"{_IN_STATE} Move work between stretches into the loop, under step.due(...).",
    )


def _lost_variables(at: int, unbroken: Record, again: Record, resumed: Record) -> list[str]:
    """Those of the loop's variables that a resume does not bring back."""

    def variables(record: Record, step: int) -> dict[str, str]:
        found: dict[str, str] = record.steps.get((step, 0), {}).get("variables", {})
        return found

    varying = {name for name, *_ in changed(variables(unbroken, 0), variables(again, 0))}
    return [
        name if expected.startswith("#") else f"{name} (is {found}, should be {expected})"
        for name, expected, found in changed(variables(again, at), variables(resumed, at))
        if expected and found and name not in varying
    ]
