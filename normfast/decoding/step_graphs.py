"""A model's decoding steps on a GPU, as CUDA graphs that may serve one call or many."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.cache import Cache, PagedCache, States, extended
from normfast.decoding.graph import Graphed, graph_mode
from normfast.decoding.layouts import Step
from normfast.decoding.packed import KEPT, PackedModel
from normfast.models.native import NativeModel
from normfast.models.structure import fixed_rotation_length
from normfast.ops import backend, fused_step
from normfast.ops.blocks import Buffers
from normfast.ops.first_use import Fallbacks, Inconclusive, Mismatch, some_rows
from normfast.ops.fused_step import join_weights, run_step

_NARROWEST = 256  # slots in a row of a graph's table
_KEPT_SHARE = 8  # the joined weights, and the KV cache between calls, each get 1/8 of the device
_GRAPHS, _EAGER = "CUDA graphs", "eager steps"
# How far a step's logits may be from the reference's, in units of the dtype's epsilon. A replay
# launches the same kernels as an eager step, but the fused step rounds at other points.
_REPLAY_ERROR, _FUSED_ERROR = 8, 32
_TF32_EPSILON = 2**-10  # the user may have allowed that for fp32 products

# From [R] tokens, an [R, W] table, [R] lengths and any [R] positions, to [R, V] logits.
StepFunction = Callable[..., Tensor]


def bucket(size: int) -> int:
    """Round up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    unit = 1 << max(0, (size - 1).bit_length() - 2)
    return -(-size // unit) * unit


@functools.cache
def _graph_fallbacks(device: torch.device) -> Fallbacks:
    return Fallbacks(device, [_GRAPHS, _EAGER])


def _require_near(what: str, ours: Tensor, expected: Tensor, error: float) -> None:
    """Compare logits by each row's distance, since rounding grows from one block to the next.

    A row's mean has no effect on its softmax. But GPT-2's is about -100, and so rounds its logits.
    """
    rows = some_rows(*expected.shape)
    found, wanted = ours[rows].float(), expected[rows].float()
    if not (is_finite := wanted.isfinite().all(1)).any():
        raise Inconclusive
    rounding = torch.finfo(expected.dtype).eps * wanted.mean(1).abs()
    allowed = error * wanted.std(1, correction=0) + rounding
    if not ((found - wanted).std(1, correction=0) <= allowed)[is_finite].all():
        raise Mismatch(what)


def _packed_step(model: PackedModel, cache: Cache, tokens: Tensor, *layout: Tensor) -> Tensor:
    return model(tokens, Step(cache, *layout))


class _FusedSteps:
    """The steps of a family with a description, in a few fused launches for each block."""

    def __init__(self, model: PackedModel, joined_bytes: int) -> None:
        self._native, self._kept_blocks = NativeModel(model.model), model.kept_blocks
        self._blocks = join_weights(self._native.blocks, joined_bytes)
        self._rotation_limit = fixed_rotation_length(model.model)

    def bind(self, cache: Cache, width: int) -> StepFunction:
        native, blocks = self._native, self._blocks
        stored = [x.flatten(1) for layer in native.attention_layers for x in cache.layers[layer]]
        (kept,) = cache.layers.get(KEPT, [None])
        rotations = native.rotations(int(min(width, self._rotation_limit)))
        buffers = Buffers(stored, rotations, kept, self._kept_blocks)

        def step(
            tokens: Tensor,
            table: Tensor,
            lengths: Tensor,
            *positions: Tensor,
            compare: bool = False,
        ) -> Tensor:
            hidden = native.embed(tokens, positions[0] if positions else lengths - 1)
            states = run_step(blocks, buffers, hidden, table, lengths, *positions, compare=compare)
            return native.logits(states)

        return step


class _Graph(NamedTuple):
    inputs: list[Tensor]
    step: Callable[[], Tensor]  # on those inputs. Running it again writes the same keys and values.
    replay: Graphed | None


class StepGraphs:
    """A graph for each size of batch and width of table. Each reads the KV cache where it lies.

    For each shape of model, the first fused step is compared with the packed way's, and the first
    replay with an eager step.

    Args:
        fused: the model runs the native way.
        is_kept: the graphs outlive a call, and with them the KV cache's memory, which each call
            borrows. Batch sizes are then rounded up to buckets, so that finished rows can leave.
        is_frozen: the weights stay as they are, so copies of them may be joined.
    """

    def __init__(
        self, model: PackedModel, fused: bool, is_kept: bool = False, is_frozen: bool = False
    ) -> None:
        self._model, self.is_kept = model, is_kept
        self._most_bytes = torch.cuda.mem_get_info(model.device)[1] // _KEPT_SHARE if is_kept else 0
        fused = fused and not fused_step.unavailable(model.device)  # it may have failed since
        self._fused = _FusedSteps(model, self._most_bytes if is_frozen else 0) if fused else None
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._layers: dict[Hashable, States] = {}  # which the graphs read and write
        self._shape: tuple[object, ...] = ()  # of the model
        self._epsilon = 0.0  # of the dtype that it computes in
        self._is_lent, self._mode = threading.Lock(), ("", False)
        self._stream = torch.cuda.current_stream(model.device)  # of the last borrower

    def _forget(self) -> None:
        self._graphs, self._layers = {}, {}

    def lend(self, cache: PagedCache) -> bool:
        """Give an empty cache the graphs' memory for its lifetime, unless another has it."""
        if not self._is_lent.acquire(blocking=False):
            return False
        weakref.finalize(cache, self._take_back)
        stream = torch.cuda.current_stream(self._model.device)
        stream.wait_stream(self._stream)
        mode = backend.select(self._model.device).name, torch.is_inference_mode_enabled()
        slots = min((len(layer[0]) for layer in self._layers.values()), default=0)
        if slots < len(cache.tokens) or mode != self._mode:
            self._forget()
            slots = bucket(len(cache.tokens))
        self._stream, self._mode = stream, mode
        cache.layers, cache.tokens = dict(self._layers), extended(cache.tokens, 0, slots)
        cache.before_move = self._forget
        return True

    def _take_back(self) -> None:
        if sum(x.nbytes for layer in self._layers.values() for x in layer) > self._most_bytes:
            self._forget()
        self._is_lent.release()

    def _adopt(self, cache: Cache) -> None:
        self._layers, cache.before_move = dict(cache.layers), self._forget
        model, keys = self._model.model, next(iter(cache.layers.values()))[0]
        sizes = model.config.vocab_size, model.config.hidden_size, len(cache.layers), keys.shape[1:]
        self._shape = type(model), keys.dtype, sizes, self._fused is None, self.is_kept
        self._epsilon = torch.finfo(keys.dtype).eps

    def _step(self, cache: Cache, inputs: list[Tensor]) -> Callable[[], Tensor]:
        """Return the fused step on these inputs if there is one that works, or else the packed."""
        double = copy.copy(cache)  # since the end of the cache itself gives its memory back
        double.before_move = None
        packed, device = partial(_packed_step, self._model, double, *inputs), self._model.device
        if self._fused is None or fused_step.unavailable(device):
            return packed
        fused = partial(self._fused.bind(cache, inputs[1].shape[1]), *inputs)
        steps: dict[str, Callable[[], Tensor]] = {
            fused_step.FUSED: fused,
            fused_step.PACKED: packed,
        }

        def check(_: str) -> Callable[[], Tensor]:
            expected = packed()
            error = _FUSED_ERROR * max(self._epsilon, _TF32_EPSILON)
            _require_near("the whole step", fused(compare=True), expected, error)
            return fused

        return fused_step.fallbacks(device).run(self._shape, steps.__getitem__, check)

    def _graph(self, cache: Cache, inputs: tuple[Tensor, ...]) -> _Graph:
        """Return the graph for these inputs, with them copied into its own."""
        if not self._layers:
            self._adopt(cache)
        rows, device = len(inputs[0]), self._model.device
        width = max(_NARROWEST, 1 << (cache.table.shape[1] - 1).bit_length())
        graph = self._graphs.get(key := (rows, width, len(inputs)))
        shapes = [(rows,), (rows, width), (rows,), (rows,)][: len(inputs)]
        fixed = graph.inputs if graph else [cache.table.new_zeros(shape) for shape in shapes]
        for own, given in zip(fixed, inputs, strict=True):
            own[..., : given.shape[-1]].copy_(given)
        if graph is None:
            step, sibling = self._step(cache, fixed), next(iter(self._graphs.values()), None)
            replay = None
            if graph_mode(device) != "off" and not _graph_fallbacks(device).failure:
                replay = Graphed(step, device, sibling and sibling.replay)
            graph = self._graphs[key] = _Graph(fixed, step, replay)
        return graph

    def _run(self, graph: _Graph) -> Tensor:
        _, step, replay = graph
        if replay is None:
            return step()

        def call(option: str) -> Tensor:
            return replay() if option == _GRAPHS else step()

        def check(_: str) -> Tensor:
            ours, expected = replay(), step()  # in this order, the eager step's keys are kept
            _require_near("a replay", ours, expected, max(_REPLAY_ERROR * self._epsilon, 1e-4))
            return expected

        fallbacks = _graph_fallbacks(self._model.device)
        if replay.captured:
            return fallbacks.run(self._shape, call, check)
        return fallbacks.run(None, call)  # any capture may fail, and not only the first

    def __call__(self, cache: Cache, *inputs: Tensor) -> Tensor:
        """Run a step of some rows of `cache`, on the inputs of a `StepFunction`."""
        live = len(inputs[0])
        rows = bucket(live) if self.is_kept else len(cache.lengths)
        if live < rows:  # a spare row repeats the last, and so writes what that one writes
            repeated = torch.arange(rows, device=self._model.device).clamp_(max=live - 1)
            inputs = tuple(x[repeated] for x in inputs)
        return self._run(self._graph(cache, inputs))[:live]
