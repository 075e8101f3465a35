"""A simulated GPU, under which the CUDA branches of rec_spark, Lightning and TorchRec run on a CPU.

A tensor is "on the GPU" if its storage carries a mark. It then reports a CUDA device, but holds and computes real
numbers. What CUDA or NCCL would refuse raises, and each call that would make the host wait for a stream is recorded.
CUDA's kernels, its autocast, races between streams, and waits within C++ or the backward pass are not simulated.
"""

import sys
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils._pytree import tree_leaves

COMPUTE_STREAM = "compute"
# Their results, or the shapes of their results, depend on numbers that are on the device.
READS_BACK = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__"),
    *("equal", "allclose", "nonzero", "unique", "masked_select", "bincount"),
}
COLLECTIVES = {"all_reduce", "all_gather", "broadcast", "all_to_all_single", "reduce_scatter", "reduce_scatter_tensor"}
COPIES_IMPLICITLY = {"copy_", "__getitem__", "__setitem__"}
INSPECTS_ONLY = {"__set__", "_has_compatible_shallow_copy_type"}
# The calls by which a step's order shows, each with the file that must have made it.
MILESTONES = {
    ("linear", ""): "dense layer",
    ("cat", "comm_ops.py"): "embeddings awaited",
    ("binary_cross_entropy_with_logits", ""): "loss",
    ("backward", ""): "backward",
}
unobserved = torch._C.DisableTorchFunction


class Wait(NamedTuple):
    stream: str
    place: str


def plain_tensors(*values):
    return [value for value in tree_leaves(values) if type(value) in (Tensor, nn.Parameter) and not value.is_meta] + [
        value for value in tree_leaves(values) if type(value).__name__ == "TableBatchedEmbeddingSlice"
    ]


def memory_of(tensor):
    return getattr(tensor.untyped_storage(), "simulated_memory", "host")


def placed(values, memory="gpu"):
    for tensor in plain_tensors(values):
        tensor.untyped_storage().simulated_memory = memory
    return values


class Stream:
    """All work is done at once, so there is nothing for one stream to await of another."""

    def __init__(self, device=None, priority=0, *, name="side"):
        self.device, self.name = torch.device(device or "cuda"), name

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        SimulatedGpu.active.record_wait(self)


class Event:
    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass


def _is_awaiting_sizes(frame):
    return frame.f_code.co_qualname == "SplitsAllToAllAwaitable._wait_impl"


class SimulatedGpu(TorchFunctionMode):
    active = None

    def __init__(self):
        super().__init__()
        SimulatedGpu.active = self
        self.device = torch.device("cuda", 0)
        self.stream = Stream(self.device, name=COMPUTE_STREAM)
        self.waits = []
        self.milestones = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        inputs = plain_tensors(args, kwargs)
        gpu_inputs = [tensor for tensor in inputs if memory_of(tensor) == "gpu"]
        caller = sys._getframe(1).f_code.co_filename.rpartition("/")[2]
        # TorchRec 1.9 copies the sizes to pinned memory first, in helpers of its own.
        if name == "tolist" and any(_is_awaiting_sizes(sys._getframe(depth)) for depth in (1, 2, 3)):
            self.milestones.append("sizes read back")
        elif gpu_inputs and (milestone := MILESTONES.get((name, caller)) or MILESTONES.get((name, ""))):
            self.milestones.append(milestone)
        if name == "__get__" and gpu_inputs:
            pretended = {"device": self.device, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", None)
            if attribute in pretended:
                return pretended[attribute]
        if name in ("to", "cpu") and inputs:
            return self._copy(args[0], args[1:] if name == "to" else ("cpu",), kwargs)

        result_is_on_gpu = self._check_inputs(name, inputs, gpu_inputs, kwargs)
        device = kwargs.get("device")
        if device is None and function in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
        if device is not None:
            result_is_on_gpu = self._is_gpu(device)
            if result_is_on_gpu:
                kwargs["device"] = "cpu"
            if result_is_on_gpu and name in ("tensor", "as_tensor"):
                self.record_wait(self.stream)
        result = function(*args, **kwargs)
        return placed(result) if result_is_on_gpu else result

    def _check_inputs(self, name, inputs, gpu_inputs, kwargs):
        """Refuse or record a call as CUDA would, and return whether its result is on the GPU."""
        if name in COLLECTIVES and len(gpu_inputs) < len(inputs):
            raise RuntimeError(f"NCCL's {name} was given a tensor on the host")
        if not gpu_inputs:
            return False
        if name in ("numpy", "__array__"):
            raise TypeError("NumPy cannot read a tensor on the GPU")
        if name.startswith("block_bucketize_sparse_features") and not inputs[0].numel():
            raise RuntimeError("FBGEMM would launch a grid of no blocks")
        # A tensor with no dimensions is passed as a number, from either side.
        if any(tensor.dim() and memory_of(tensor) != "gpu" for tensor in inputs):
            if name not in COPIES_IMPLICITLY | INSPECTS_ONLY:
                raise RuntimeError(f"{name} was given tensors on the GPU and on the host")
            if name in COPIES_IMPLICITLY:
                self.record_wait(self.stream)
            return memory_of(inputs[0]) == "gpu"
        takes_a_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in inputs[1:])
        has_unknown_size = name == "repeat_interleave" and len(inputs) > 1 and "output_size" not in kwargs
        if name in READS_BACK or takes_a_mask or has_unknown_size:
            self.record_wait(self.stream)
        return True

    def _copy(self, source, arguments, options):
        must_copy = options.pop("copy", False)
        was_on_gpu = memory_of(source) == "gpu"
        if arguments and isinstance(arguments[0], Tensor):
            to_gpu, dtype, non_blocking = memory_of(arguments[0]) == "gpu", arguments[0].dtype, False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
            to_gpu = was_on_gpu if device is None else self._is_gpu(device)
        if to_gpu != was_on_gpu and not (non_blocking and memory_of(source) == "pinned"):
            self.record_wait(self.stream)
        result = source.to(dtype or source.dtype, copy=must_copy or to_gpu != was_on_gpu)
        return placed(result) if to_gpu else result

    def _is_gpu(self, device):
        device = torch.device(device)
        if device.type == "cuda" and device.index not in (None, self.device.index):
            raise RuntimeError(f"The rank of {self.device} used {device}")
        return device.type == "cuda"

    def record_wait(self, stream):
        frames = [frame for frame in traceback.extract_stack(limit=12) if frame.filename != __file__]
        caller = next(frame for frame in reversed(frames) if "/torch/" not in frame.filename or frame is frames[0])
        self.waits.append(Wait(stream.name, "/".join(Path(caller.filename).parts[-3:]) + f":{caller.lineno}"))

    def set_device(self, device):
        self.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        self.stream.device = self.device

    def on_stream(self, stream):
        return mock.patch.object(self, "stream", stream or self.stream)


def cuda_patches(gpu, gpu_count):
    card = SimpleNamespace(name="simulated GPU", major=9, minor=0, total_memory=80 * 10**9)
    answers = {
        "is_available": True,
        "device_count": gpu_count,
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "mem_get_info": (card.total_memory // 2, card.total_memory),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "get_rng_state_all": [],
        **dict.fromkeys(["set_rng_state_all", "manual_seed_all", "empty_cache"]),
    }
    functions = {name: partial(lambda answer, *_, **__: answer, answer) for name, answer in answers.items()}
    host_generator, empty = torch.Generator, torch.empty

    def pinnable_empty(*shape, pin_memory=False, **options):
        return placed(empty(*shape, **options), "pinned") if pin_memory else empty(*shape, **options)

    def record_stream(tensor, stream):
        assert tensor.is_cuda, "record_stream was called on a tensor on the host"

    return [
        mock.patch.multiple(torch.cuda, **functions, Stream=Stream, Event=Event, stream=gpu.on_stream),
        mock.patch.multiple(
            torch.cuda,
            set_device=gpu.set_device,
            current_device=lambda: gpu.device.index,
            current_stream=lambda device=None: gpu.stream,
            default_generators=[torch.default_generator] * gpu_count,
        ),
        mock.patch.object(Tensor, "pin_memory", lambda tensor: placed(tensor.clone(), "pinned")),
        mock.patch.object(torch, "empty", pinnable_empty),
        mock.patch.object(Tensor, "record_stream", record_stream),
        mock.patch.object(torch, "Generator", lambda device=None: host_generator()),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, create=True),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: None),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
    ]


def fbgemm_patches():
    """Build the tables with FBGEMM's CPU kernels, wherever the plan puts them."""
    tables_class = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    build, look_up = tables_class.__init__, tables_class.forward

    def build_for_cpu(tables, embedding_specs, **options):
        on_cpu = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
        with unobserved():
            build(tables, [(*spec[:2], *on_cpu) for spec in embedding_specs], **options | {"device": "cpu"})
            placed([tables.weights_host, getattr(tables, "momentum1_host", None)])

    def look_up_on_cpu(tables, indices, offsets, **options):
        with unobserved():
            assert memory_of(indices) == memory_of(offsets) == "gpu", "the ids are on the host"
            return placed(look_up(tables, indices, offsets, **options))

    return [mock.patch.multiple(tables_class, __init__=build_for_cpu, forward=look_up_on_cpu)]


def nccl_patches():
    """Send NCCL's work to gloo, which lacks the collectives whose pieces differ in size."""
    init_process_group, broadcast_objects = dist.init_process_group, dist.broadcast_object_list
    finished = SimpleNamespace(wait=lambda: None)

    def reduce_scatter(output, pieces, group=None, async_op=False):
        with unobserved():
            for rank, piece in enumerate(pieces):
                total = piece.detach().clone()
                dist.all_reduce(total, group=group)
                if rank == dist.get_rank():
                    output.copy_(total)
        return finished

    def all_gather(pieces, local_piece, group=None, async_op=False):
        for rank, piece in enumerate(pieces):
            if rank == dist.get_rank():
                piece.copy_(local_piece)
            dist.broadcast(piece, rank, group=group)
        return finished

    def broadcast_object_list(*arguments, **options):
        with unobserved():
            broadcast_objects(*arguments, **options)

    patch = mock.patch.multiple(
        dist,
        init_process_group=lambda backend, device_id=None, **options: init_process_group("gloo", **options),
        reduce_scatter=reduce_scatter,
        all_gather=all_gather,
        broadcast_object_list=broadcast_object_list,
    )
    return [patch]


@contextmanager
def simulated_gpu(*, gpu_count=1):
    """Yield the GPU, whose `waits` grow as the block runs. TorchRec must have been imported before."""
    gpu = SimulatedGpu()
    with ExitStack() as stack:
        for context in (*cuda_patches(gpu, gpu_count), *fbgemm_patches(), *nccl_patches(), gpu):
            stack.enter_context(context)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield gpu
