"""A pretend GPU, for the code around the kernels. Its memory is the host's.

Like CUDA it refuses to mix its tensors with the CPU's, and can warn each time the host would
wait for it. A captured graph replays the same operations on the same memory, and no Python.

It has two of torch's rules for graphs. Destroying one frees the cuBLAS workspace of its stream,
which other graphs may have recorded (pytorch#193402), and ends any capture (pytorch#161037).
"""

import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from normfast.models.native import PLAIN_TENSORS
from normfast.ops import backend, fused_step
from normfast.ops.cuda import Cuda
from tests.gpu import emulation

aten = torch.ops.aten
NAME = "pretend"
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# The ops whose CUDA kernels read a result back. normfast goes by torch's tags, and this does not.
_SYNCING = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose),
    *(aten.nonzero, aten.argwhere, aten.masked_select, aten.bincount, aten.histc),
    *(aten._unique, aten._unique2, aten.unique_dim, aten.unique_consecutive),
}
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm}


class Stream:
    cuda_stream = 0
    workspace = None  # cuBLAS's, which the first product on the stream allocates

    def __init__(self, *_):
        pass

    def wait_stream(self, _):
        pass


class State:
    sync_debug_mode = "default"
    has_triton = False
    recording = None  # the steps of the graph being captured
    workspaces = None  # those that its products use
    is_invalidated = False  # that capture
    stream = Stream()


def _sync(cause):
    if State.recording is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
    if State.sync_debug_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    if State.sync_debug_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, host.shape, **layout, dtype=host.dtype, device=f"{NAME}:0"
        )
        self.host = host
        return self

    def __repr__(self):
        return f"Remote({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return Remote(self.host)

    @data.setter
    def data(self, other):
        self.host = other.host

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})


def _check(op, args, kwargs, leaves):
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    local = [x for x in tensors if not isinstance(x, Remote) and x.dim()]
    if op.overloadpacket in _INDEXING:
        masks = [x for x in args[1] if x is not None and x.dtype == torch.bool]
        if not isinstance(args[0], Remote):
            raise RuntimeError("indices should be either on cpu or on the same device")
        if len(args) > 2 and any(x is args[2] for x in local):
            raise RuntimeError(f"{op}: the values are on the CPU")
        waits = local or masks
    elif op.overloadpacket in (aten.copy_, aten._to_copy):
        waits = leaves or any(not isinstance(x, Remote) for x in tensors)
    elif local:
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
    elif op is aten.repeat_interleave.Tensor:
        waits = kwargs.get("output_size") is None
    elif op is aten.isin.Tensor_Tensor:  # from this size on, it takes the unique elements first
        waits = args[1].numel() >= int(10 * args[0].numel() ** 0.145)
    else:
        waits = op.overloadpacket in _SYNCING
    if waits:
        _sync(op)


def _run(op, /, *args, **kwargs):
    if op.namespace == "normfast":  # its kernel is Python, which must see this device
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if op is aten.to.device:  # inside such a kernel, torch does not decompose it
        return op.decompose(*args, **kwargs)
    leaves = torch.device(kwargs.get("device") or NAME).type == "cpu"
    _check(op, args, kwargs, leaves)
    if op.overloadpacket in _PRODUCTS:
        State.stream.workspace = State.stream.workspace or object()
        if State.recording is not None:
            State.workspaces.add(State.stream.workspace)
    inner, options = pytree.tree_map_only(Remote, lambda x: x.host, (args, kwargs))
    options |= {"device": "cpu"} if "device" in options else {}
    if op is aten.histc.default and not inner[0].is_floating_point():  # CUDA's takes integers
        return Remote(op(inner[0].double(), *inner[1:], **options).to(inner[0].dtype))
    call = partial(op, *inner, **options)
    if op._schema.is_mutable:
        changed = kwargs.get("out", args[0] if args else None)
        resized = "out" in kwargs and not changed.numel()
        if torch.Tag.inplace_view in op.tags or resized:  # a new shape holds at once
            call()
            _follow(changed)
        if torch.Tag.inplace_view not in op.tags:
            enqueue(call)
        return changed if op._schema.returns else None
    result = call()
    if State.recording is not None and not op.is_view:
        allocates = "empty" in op.__name__  # it does no work, but the graph must hold its memory
        State.recording.append(_Held(result) if allocates else partial(_run_again, call, result))
    return result if leaves else pytree.tree_map_only(torch.Tensor, Remote, result)


class _Held(NamedTuple):
    memory: torch.Tensor

    def __call__(self):
        pass


def _run_again(call, result):
    pytree.tree_map(_refill, result, call())


def _follow(tensor):
    """Give a tensor the shape that its memory has taken."""
    host = getattr(tensor, "host", tensor)
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        torch._C.TensorBase.data.__set__(tensor, Remote(tensor.host))


def _refill(old, new):
    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
        old.copy_(new)


def enqueue(call):
    """Work that is being captured does not run until it is replayed."""
    call() if State.recording is None else State.recording.append(call)


class Graph:
    _stream = None

    def capture_begin(self, *_, **__):
        self._steps = State.recording = []
        self._workspaces = State.workspaces = set()
        self._stream, State.is_invalidated = State.stream, False

    def capture_end(self):
        State.recording = None
        if State.is_invalidated:
            raise RuntimeError("operation failed due to a previous error during capture")

    def __del__(self):
        if self._stream is not None:
            self._stream.workspace, State.is_invalidated = None, True

    @property
    def launches(self):
        return sum(not isinstance(step, _Held) for step in self._steps)

    def pool(self):
        return None

    def replay(self):
        if self._workspaces - {self._stream.workspace}:
            raise RuntimeError("an illegal memory access: the cuBLAS workspace has been freed")
        for step in self._steps:
            step()


@contextmanager
def _on_stream(stream):
    before, State.stream = State.stream, stream
    try:
        yield
    finally:
        State.stream = before


def on_the_host(launch):
    """Return a launch of Triton's that takes this device's tensors."""

    def enqueued(*arguments, **constants):
        arguments = pytree.tree_map_only(Remote, lambda x: x.host, arguments)
        enqueue(partial(launch, *arguments, **constants))

    return enqueued


def _install_triton():
    """Triton's interpreter is slow, so the fused step is there only for a test that asks for it."""
    fused_step._launch = on_the_host(fused_step._launch)
    fused_step._import_failure = lambda: None if State.has_triton else "it was not asked for"


def install():
    """For the rest of the process, make this the accelerator, served by the CUDA kernels."""
    emulation.install()
    _setup_privateuseone_for_python_backend(NAME)
    torch.get_device_module(NAME).get_amp_supported_dtype = lambda: [torch.float16]
    State.library = library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default):
        library.impl(op, partial(_run, op), "PrivateUse1")
    backend._BEST_FIRST[NAME] = ("cuda",)
    launch = Cuda._run
    Cuda._run = lambda *arguments: enqueue(partial(launch, *arguments))
    torch.cuda.CUDAGraph, torch.cuda.Stream, torch.cuda.stream = Graph, Stream, _on_stream
    torch.cuda.current_stream = lambda _=None: State.stream
    torch.cuda.is_current_stream_capturing = lambda: State.recording is not None
    torch.cuda.get_sync_debug_mode = lambda: ["default", "warn", "error"].index(
        State.sync_debug_mode
    )
    torch.cuda.set_sync_debug_mode = partial(setattr, State, "sync_debug_mode")
    torch.cuda.synchronize = lambda: None
    torch.cuda.mem_get_info = lambda _: (1 << 33, 1 << 33)
    PLAIN_TENSORS.add(Remote)
    _install_triton()
