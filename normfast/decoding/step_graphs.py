"""A model's decoding steps on a GPU, as CUDA graphs that may serve one call or many."""

import copy
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.cache import Cache, PagedCache, States, extended
from normfast.decoding.graph import Graphed
from normfast.decoding.layouts import Step
from normfast.decoding.packed import KEPT, PackedModel
from normfast.models.native import NativeModel
from normfast.models.structure import fixed_rotation_length
from normfast.ops import backend
from normfast.ops.blocks import Buffers
from normfast.ops.fused_step import join_weights, run_step

_NARROWEST = 256  # slots in a row of a graph's table
_KEPT_SHARE = 8  # the joined weights, and the KV cache between calls, each get 1/8 of the device

# From [R] tokens, an [R, W] table, [R] lengths and any [R] positions, to [R, V] logits.
StepFunction = Callable[..., Tensor]


def bucket(size: int) -> int:
    """Round up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    unit = 1 << max(0, (size - 1).bit_length() - 2)
    return -(-size // unit) * unit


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

        def step(tokens: Tensor, table: Tensor, lengths: Tensor, *positions: Tensor) -> Tensor:
            hidden = native.embed(tokens, positions[0] if positions else lengths - 1)
            return native.logits(run_step(blocks, buffers, hidden, table, lengths, *positions))

        return step


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Graphed


class StepGraphs:
    """A graph for each size of batch and width of table. Each reads the KV cache where it lies.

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
        self._fused = _FusedSteps(model, self._most_bytes if is_frozen else 0) if fused else None
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._layers: dict[Hashable, States] = {}  # which the graphs read and write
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

    def _graph(self, cache: Cache, rows: int, inputs: int) -> _Graph:
        if not self._layers:
            self._layers, cache.before_move = dict(cache.layers), self._forget
        width = max(_NARROWEST, 1 << (cache.table.shape[1] - 1).bit_length())
        if (key := (rows, width, inputs)) not in self._graphs:
            shapes = [(rows,), (rows, width), (rows,), (rows,)][:inputs]
            fixed = [cache.table.new_zeros(shape) for shape in shapes]
            if self._fused is not None:
                step = self._fused.bind(cache, width)
            else:  # a copy, since the end of the cache itself gives its memory back
                double = copy.copy(cache)
                double.before_move = None
                step = partial(_packed_step, self._model, double)
            sibling = next((x.replay for x in self._graphs.values()), None)
            replay = Graphed(partial(step, *fixed), self._model.device, sibling)
            self._graphs[key] = _Graph(fixed, replay)
        return self._graphs[key]

    def __call__(self, cache: Cache, *inputs: Tensor) -> Tensor:
        """Run a step of some rows of `cache`, on the inputs of a `StepFunction`."""
        live = len(inputs[0])
        rows = bucket(live) if self.is_kept else len(cache.lengths)
        graph = self._graph(cache, rows, len(inputs))
        if live < rows:  # a spare row repeats the last, and so writes what that one writes
            repeated = torch.arange(rows, device=self._model.device).clamp_(max=live - 1)
            inputs = tuple(x[repeated] for x in inputs)
        for fixed, given in zip(graph.inputs, inputs, strict=True):
            fixed[..., : given.shape[-1]].copy_(given)
        return graph.replay()[:live]
