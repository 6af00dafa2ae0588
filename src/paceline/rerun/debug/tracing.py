"""Following NaN and infinity through the operations of a step, back to the one that made them.

Healthy steps have such values too, as in an attention mask. So each is followed from tensor to
tensor, and only those count that reach the loss or the state.
"""

import linecache
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from traceback import walk_tb
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from paceline.distributed.wrappers import local, named_modules_in, named_parameters_in
from paceline.rerun import observe
from paceline.rerun.debug.tensors import extremes, trained_tensors, worst
from paceline.rerun.recorder import error_text
from paceline.run import evaluate
from paceline.store.debug_reports import Origin, Phase
from paceline.torch_private import (
    TorchDispatchMode,
    autograd_number,
    current_autograd_node,
    next_autograd_number,
    tree_leaves,
    tree_map_only,
    written_arguments,
)

_UNNAMED = tuple(os.path.dirname(each) + os.sep for each in (torch.__file__, observe.__file__))
_READING = os.path.join(observe.PACELINE, "data", "")
_MOST_OUTPUTS = 10_000  # of modules, whose checksums are kept
_SEVERITY = ("-inf", "inf", "NaN")
# These give memory as it is, or as another rank is about to fill it.
_UNSET = re.compile(r"aten::(new_)?empty|aten::(resize|set)_|_?c10d")
_PICKING = ("index", "index_select", "gather", "take", "embedding")  # some values, out of many

Lines = Iterable[tuple[str, int]]  # files and their lines, innermost first


class Forgiving(TorchDispatchMode):
    """An operation that raises the `expected` error gives zeros instead, and the error is noted.

    Otherwise the error would end the user's loop, and the next attempt would need a new process.
    """

    supports_higher_order_operators = True

    def __init__(self, expected: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._expected = expected and _without_numbers(expected)
        self.error: str | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), self:  # compiled code has no operations
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not set(types) <= {torch.Tensor, nn.Parameter}:
            return NotImplemented  # a DTensor, say, comes back as operations on its local part
        return self.call(op, args, kwargs or {})

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except Exception as error:
            if self.error is None and _without_numbers(error_text(error)) != self._expected:
                raise
            with suppress(Exception):
                self.error = self.error or error_text(error)
                return _zeros_like_result(op, args, kwargs)
            raise


def _without_numbers(text: str) -> str:
    return re.sub(r"-?\d+", "", text)


def _zeros_like_result(op: Any, args: Any, kwargs: Any) -> Any:
    if written := written_arguments(op, args, kwargs):
        return written[0]
    device = _tensors((args, kwargs))[0].device
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
    shapes = op(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda each: torch.zeros_like(each, device=device), shapes)


class _Place(NamedTuple):
    module: str | None = None
    own: tuple[str, int] | None = None  # the innermost line of the user's
    library: tuple[str, int] | None = None  # a line further in, unless it is torch's
    evaluating: bool = False


class _Source(NamedTuple):
    """Where the bad values of a tensor come from."""

    order: int
    origin: Origin
    is_mask: bool  # -inf that was put there on purpose


class Tracer(Forgiving):  # type: ignore[no-untyped-call]
    """Watches one attempt at a step."""

    def __init__(self, state: Mapping[str, Any], expected: str | None, rank: int) -> None:
        super().__init__(expected)
        self._state, self._rank = state, rank
        self._names = {module: name for name, module in named_modules_in(state)}
        self._modules: list[nn.Module] = []  # that are running
        self._phase: Phase = "forward"
        self._parameters = [p for p in named_parameters_in(state).values() if not is_lazy(p)]
        self._weights, self._gradients = _storages(map(local, self._parameters)), set[Any]()
        self._places: dict[int, _Place] = {}  # where each autograd node was made, by its number
        self._sources: WeakKeyDictionary[Any, _Source] = WeakKeyDictionary()  # by storage
        self._order = count()
        self._loss: _Source | None = None  # of the latest number that has a gradient
        self._losses: list[_Source] = []  # those from which a backward pass has begun
        self._numbers: dict[int, _Source] = {}  # of all tensors with one value
        self._raised: tuple[str, _Source] | None = None  # an operation's latest error
        self._tested: _Source | None = None  # of the latest bad value that was compared
        self._is_paused = False
        self.peaks: dict[str, float] = {}  # the highest value of the forward pass, by dtype
        self.outputs: list[tuple[str, str]] = []  # each module's name, and a checksum

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._entered))
            stack.enter_context(register_module_forward_hook(self._returned))
            stack.enter_context(super().active())
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def checksum(self, value: Any) -> str:
        with self.paused(), suppress(RuntimeError):  # within torch.vmap, tensors have no memory
            return observe.checksum([leaf for _, leaf in observe.leaves(value)])
        return ""

    def look_at_batch(self, parts: Iterable[Any]) -> None:
        """Its bad values may have come through NumPy, where no operation is seen."""
        for tensor in _strided(parts):
            if (value := worst(*extremes(tensor))) and self._source_of(tensor) is None:
                source = self._new(value, tensor, None, "batch", _Place(), made=False)
                self._sources[tensor.untyped_storage()] = source

    def origin(self, broken: Sequence[str], error: BaseException | None) -> Origin | None:
        """That of the step's fault. `broken` are the tensors of the state that it has spoilt."""
        text = error_text(error) if error else None
        if self._raised is not None and (self.error or self._raised[0] == text):
            return self._raised[1].origin
        tensors = trained_tensors(self._state, gradients=True)
        reached = [(name, tensors[name]) for name in broken if name in tensors]
        if error is not None:  # the script may have refused a gradient
            parameters = named_parameters_in(self._state).items()
            reached += [(name, local(p.grad)) for name, p in parameters]
        sources = [(name, self._source_of(tensor)) for name, tensor in reached]
        found = [each for each in (*self._losses, self._loss, *dict(sources).values()) if each]
        if found:
            first = min(found, key=lambda each: each.order)
            if first.origin["phase"] != "update":
                return first.origin
            name = next((name for name, source in sources if source is first), "")
            return first.origin | {"module": name.partition(" (")[0].rpartition(".")[0] or None}
        if self._tested and re.search(r"(?i)\b(nan|inf)\b", text or ""):
            return self._tested.origin  # a check has refused it, as a distribution's does
        if error is not None:
            return origin_of(error, self._phase, self._rank, self._module())
        numbers = list(self._numbers.values())  # a logged value that has no gradient
        numbers = [each for each in numbers if not each.is_mask] or numbers
        return numbers[0].origin if len(numbers) == 1 else None

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._is_paused or not hasattr(op, "is_view") or _UNSET.match(op.name()):
            return super().call(op, args, kwargs)
        inputs = _tensors((args, {name: v for name, v in kwargs.items() if name != "out"}))
        written = _strided(_tensors(written_arguments(op, args, kwargs)))
        self._follow_phase(inputs, written)
        # What it overwrites cannot be looked at afterwards.
        before = {id(tensor): worst(*extremes(tensor)) for tensor in written}
        forgiven = self.error
        try:
            result = super().call(op, args, kwargs)
        except Exception as error:
            self._note_error(error_text(error), op, inputs)
            raise
        if self.error and not forgiven:
            self._note_error(self.error, op, inputs)
        if op.is_view:
            return result
        source = None
        outputs = {id(each): each for each in [*written, *_strided(_tensors(result))]}
        for place, tensor in enumerate(outputs.values()):
            if tensor.dtype is torch.bool:
                self._tested = self._fault_among(inputs) or self._tested
            low, high = extremes(tensor)
            if (value := worst(low, high)) is None:
                self._note_finite(tensor, high, id(tensor) in before)
            else:
                is_mask = any(each == -math.inf for each in args if isinstance(each, float))
                source = source or self._source(value, tensor, op, inputs, before, is_mask)
                self._sources[tensor.untyped_storage()] = source
            # Only a first output can be the loss: nll_loss gives its total weight as well.
            is_number = not place and tensor.numel() == 1 and tensor.is_floating_point()
            if is_number and _name(op) != "ones_like":
                self._note_number(source if value else None, inputs)
        return result

    def _follow_phase(self, inputs: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        """The update begins when a gradient is read, or a parameter written."""
        if current_autograd_node() is not None:
            self._losses += filter(None, [self._loss])
            self._phase, self._loss = "backward", None
            return
        if self._phase == "backward":
            self._phase = "forward"  # perhaps of the next microbatch
            self._gradients = _storages(local(each.grad) for each in self._parameters)
        if self._modules:
            self._phase = "forward"
        elif _storages(inputs) & self._gradients or _storages(written) & self._weights:
            self._phase = "update"
        # Autograd has made this operation's node already, if it has one.
        if (number := next_autograd_number() - 1) not in self._places:
            self._places[number] = _place(self._module(), _running_lines())

    def _note_finite(self, tensor: torch.Tensor, highest: float, was_written: bool) -> None:
        if self._phase == "forward" and highest > self.peaks.get(dtype := _dtype(tensor), 0):
            self.peaks[dtype] = highest
        if was_written and tensor.nbytes == (storage := tensor.untyped_storage()).nbytes():
            self._sources.pop(storage, None)

    def _note_number(self, source: _Source | None, inputs: list[torch.Tensor]) -> None:
        if source is not None:
            self._numbers[source.order] = source
        if self._phase == "forward" and any(each.requires_grad for each in inputs):
            self._loss = source

    def _note_error(self, text: str, op: Any, inputs: list[torch.Tensor]) -> None:
        """It may have refused a NaN, and then the fault lies further back."""
        if self._raised is None or not self.error:
            fault = self._fault_among(inputs)
            self._raised = text, fault or self._here("error", None, op, made=True)

    def _fault_among(self, inputs: list[torch.Tensor]) -> _Source | None:
        sources = map(self._source_of, inputs)
        return next((each for each in sources if each and not each.is_mask), None)

    def _source(
        self,
        value: str,
        output: torch.Tensor,
        op: Any,
        inputs: list[torch.Tensor],
        before: dict[int, str | None],
        is_mask: bool,
    ) -> _Source:
        """That of a bad output: the source of the worst input, or else this very operation."""
        if _name(op) in _PICKING:  # its input may be a whole dataset, too large to look at
            bad = [(value, inputs[0])]
        else:
            values = (before[id(t)] if id(t) in before else worst(*extremes(t)) for t in inputs)
            bad = [(v, tensor) for v, tensor in zip(values, inputs, strict=True) if v]
        known = [(v, source) for v, tensor in bad if (source := self._source_of(tensor))]
        if faults := [(v, source) for v, source in known if not source.is_mask]:
            return max(faults, key=lambda each: (_SEVERITY.index(each[0]), -each[1].order))[1]
        if unknown := [v for v, tensor in bad if v != "-inf" and not self._source_of(tensor)]:
            return self._here(unknown[0], output, op, made=False)
        if known and value != "NaN":
            return known[0][1]
        is_mask = value == "-inf" and (is_mask or bool(bad))
        return self._here(value, output, op, made=value == "NaN" or not bad, is_mask=is_mask)

    def _source_of(self, tensor: Any) -> _Source | None:
        return self._sources.get(tensor.untyped_storage()) if _strided([tensor]) else None

    def _here(
        self, value: str, output: torch.Tensor | None, op: Any, *, made: bool, is_mask: bool = False
    ) -> _Source:
        lines, name = list(_running_lines()), _name(op)
        if (node := current_autograd_node()) is not None:
            place = self._places.get(autograd_number(node), _Place())
            return self._new(value, output, f"{node.name()} ({name})", "backward", place, made=made)
        reading = next((at for at, line in enumerate(lines) if line[0].startswith(_READING)), None)
        if reading is None:
            source = self._new(
                value, output, name, self._phase, _place(self._module(), lines), made
            )
        else:  # if it is made here, then by the dataset, the transform or the collate function
            place = _place(None, lines[:reading] if made else ())
            place = place._replace(evaluating=_place(None, lines).evaluating)
            source = self._new(value, output, name if made else None, "batch", place, made)
        return source._replace(is_mask=is_mask)

    def _new(
        self,
        value: str,
        tensor: torch.Tensor | None,
        op: str | None,
        phase: Phase,
        place: _Place,
        made: bool,
    ) -> _Source:
        dtype = None if tensor is None else _dtype(tensor)
        origin = _origin(value, phase, place, self._rank) | {"op": op, "dtype": dtype, "made": made}
        return _Source(next(self._order), origin, is_mask=False)

    def _entered(self, module: nn.Module, _: Any) -> None:
        self._modules.append(module)

    def _returned(self, module: nn.Module, _: Any, output: Any) -> None:
        while self._modules and self._modules.pop() is not module:
            pass  # an error has been caught, and has left those without returning
        if module in self._names and len(self.outputs) < _MOST_OUTPUTS:
            self.outputs.append((self._names[module], self.checksum(output)))

    def _module(self) -> str | None:
        """The innermost that is running: by its name in the state, or else by its class."""
        names = [self._names[each] for each in self._modules if each in self._names]
        return next(reversed(names or [type(each).__name__ for each in self._modules]), None)


def origin_of(error: BaseException, phase: Phase, rank: int, module: str | None = None) -> Origin:
    """That of an error which no operation has raised."""
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    return _origin("error", phase, _place(module, reversed(lines)), rank)


def _origin(value: str, phase: Phase, place: _Place, rank: int) -> Origin:
    file, line = place.own or place.library or (None, None)
    return Origin(
        module=place.module,
        op=None,
        phase=phase,
        file=file and os.path.abspath(file),
        line=line,
        code=linecache.getline(file, line).strip() if file and line else "",
        library="{}:{}".format(*place.library) if place.own and place.library else None,
        value=value,
        dtype=None,
        made=True,
        evaluating=place.evaluating,
        rank=rank,
    )


def _place(module: str | None, lines: Lines) -> _Place:
    own = library = None
    evaluating = False
    for file, line in lines:
        evaluating |= file == evaluate.__file__
        if own is None and observe.is_users(file):
            own = file, line
        elif not (own or library or file.startswith(_UNNAMED)):
            library = (file, line) if observe.is_installed(file) else None
    return _Place(module, own, library, evaluating)


def _running_lines() -> Iterator[tuple[str, int]]:
    return ((f.f_code.co_filename, f.f_lineno) for f in observe.outwards(sys._getframe(1)))


def _name(op: Any) -> str:
    """Such as "addmm"."""
    return str(op.overloadpacket.__name__)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _tensors(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _strided(values: Iterable[Any]) -> list[torch.Tensor]:
    return [v for v in values if isinstance(v, torch.Tensor) and v.layout is torch.strided]


def _storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in _strided(values)}
