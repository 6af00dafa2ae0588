"""Recording what a start is made of, and saying what has changed since the last. On rank 0."""

import os
import time
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import nn

from paceline.checkpoint import script
from paceline.data.digest import digest
from paceline.data.plan.feed import Feed
from paceline.distributed.device import accelerators_of
from paceline.distributed.wrappers import local, named_modules_in
from paceline.store import environment, provenance, sources
from paceline.store.configs import ADDRESS
from paceline.store.folder import Folder
from paceline.store.provenance import Difference, Record, compared
from paceline.store.secrets import masked
from paceline.timeline.not_exact import NotExact
from paceline.torch_private import imported

_WEIGHTS_READ = 2**25  # bytes. Of a larger model, only both ends of every tensor count


class Provenance:
    """This start. Make it before a checkpoint is loaded, and `record` it afterwards.

    Args:
        device: Where the batches go, if the run moves them.
        ranks: How many there are.
        is_new: Whether there is no checkpoint, so that the state holds the first weights.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        feed: Feed,
        device: torch.device | None,
        ranks: int,
        *,
        is_new: bool,
    ) -> None:
        main, self._files = environment.sources()
        code = {name: sources.checksum(file.content) for name, file in self._files.items()}
        project = os.path.dirname(self._files[main].path) if main else os.getcwd()
        self._record = Record(
            step=0,
            time=round(time.time(), 3),
            command=environment.command(),
            folder=os.getcwd(),
            git=_git(project, tuple(code.values())),
            script=main,
            sources=code,
            paths={name: file.path for name, file in self._files.items()},
            packages=environment.imported(),
            hardware=_hardware(state, device) | {"ranks": ranks},
            modules=_modules(state),
            optimizers=optimizers_of(state),
            weights=_weights(state) if is_new else {},
            data=feed.checksums(),
        )

    def record(self, folder: Folder, step: int, say: Callable[[str], None], *, live: bool) -> None:
        """Compare it with the earlier starts and, if the run goes on from `step`, add it."""
        now, records = self._record, provenance.read(folder)
        if (before := provenance.at(records, step - 1)) is not None:
            # A run that has ended computes nothing more, but its weights must fit the model.
            hardware = now["hardware"] if live else None
            _warn(before, now["modules"], hardware, f"from step {step} on, the run is not exact")
        if not live:
            return
        now["step"] = step
        if records:
            now["weights"] = now["weights"] or records[-1]["weights"]
            if news := provenance.news(records[-1], now):
                say(f"since the last start, {news}")
        sources.add(folder, (file.content for file in self._files.values()))
        provenance.add(folder, now)

    def complete(self, folder: Folder) -> None:
        """As the run ends, add the files that were imported within it, as by a function."""
        now = self._record
        late = {
            name: file
            for name, file in environment.sources()[1].items()
            # One that was edited meanwhile may not be as it was imported.
            if name not in self._files and os.path.getmtime(file.path) < now["time"]
        }
        if late:
            now["sources"] |= {name: sources.checksum(file.content) for name, file in late.items()}
            now["paths"] |= {name: file.path for name, file in late.items()}
            now["late"] = sorted(late)
            sources.add(folder, (file.content for file in (self._files | late).values()))
            provenance.complete(folder, now)


def optimizers_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """The classes and settings of the state's optimizers and schedulers."""
    return masked(script.classes(state) | script.hyperparameters(state))


def warn_of_changes(folder: Folder, state: Mapping[str, Any], step: int) -> None:
    """Warn if a model that was loaded at `step` does not compute as it did in the run."""
    if (before := provenance.at(provenance.read(folder), step - 1)) is not None:
        effect = "the scores can differ from those of the model as it was trained"
        _warn(before, _modules(state), _hardware(state, None), effect)


def _warn(
    before: Record, modules: dict[str, str], hardware: dict[str, Any] | None, effect: str
) -> None:
    entries = {_entry(name) for name in modules} & {_entry(name) for name in before["modules"]}
    trees = compared("modules", before["modules"], modules)
    found = [each for each in trees if _entry(each.name) in entries]
    if hardware is not None:
        found += compared("hardware", before["hardware"], hardware)
        was, now = before["packages"].get("torch"), environment.imported().get("torch")
        found += [Difference("packages", "torch", was, now)] * (was != now)
    if causes := provenance.in_one_line([each for each in found if each.name != "ranks"]):
        warnings.warn(f"{effect}: {causes}", NotExact, stacklevel=1)


def _entry(name: str) -> str:
    """The key in the state under which a module lies."""
    return name.partition(".")[0]


@cache
def _git(project: str, code: tuple[str, ...]) -> dict[str, Any] | None:
    """Asked once for the same code, which a later commit does not change."""
    return environment.git(project)


def _hardware(state: Mapping[str, Any], target: torch.device | None) -> dict[str, Any]:
    """What decides the last bits of a result."""
    devices, backends = accelerators_of(state, target), torch.backends
    names = {torch.cuda.get_device_name(d) if d.type == "cuda" else d.type for d in devices}
    found = {
        "device": ", ".join(sorted(names)) or f"cpu ({backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
    }
    if any(device.type == "cuda" for device in devices):
        found |= {
            "cuda": torch.version.cuda or torch.version.hip,
            "cudnn": backends.cudnn.version(),  # type: ignore[no-untyped-call]
            "cudnn.benchmark": backends.cudnn.benchmark,
            "cudnn.deterministic": backends.cudnn.deterministic,
            "cudnn.conv.fp32_precision": backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            "cuda.matmul.fp32_precision": backends.cuda.matmul.fp32_precision,
        }
    return found


def _modules(state: Mapping[str, Any]) -> dict[str, str]:
    """As in {"model.0": "ReLU()"}, however the model is wrapped, compiled or sharded."""
    sharded = imported("torch.distributed.fsdp", "FSDPModule")

    def described(module: nn.Module) -> str:
        kinds = (kind for kind in type(module).__mro__ if not issubclass(kind, sharded))
        return f"{next(kinds).__name__}({ADDRESS.sub('', module.extra_repr())})"

    mask = cache(masked)  # most layers repeat
    return {name: mask(described(module)) for name, module in named_modules_in(state)}


def _weights(state: Mapping[str, Any]) -> dict[str, str]:
    """A checksum of this rank's part of each parameter and buffer."""
    tensors: dict[str, Any] = {}
    for prefix, module in named_modules_in(state):
        own = module.named_parameters(prefix, False), module.named_buffers(prefix, False)
        tensors |= {name: t for name, t in chain(*own) if not nn.parameter.is_lazy(t)}
    parts = {name: local(tensor.detach()) for name, tensor in tensors.items()}
    plain = {
        n: t for n, t in parts.items() if type(t) is torch.Tensor and t.layout == torch.strided
    }
    share = _WEIGHTS_READ / max(sum(tensor.nbytes for tensor in plain.values()), 1)

    def checksum(flat: torch.Tensor) -> str:
        end = int(len(flat) * share / 2) + 1024
        return f"{digest(flat if 2 * end >= len(flat) else [flat[:end], flat[-end:]]):08x}"

    return {name: checksum(tensor.reshape(-1)) for name, tensor in plain.items()}
