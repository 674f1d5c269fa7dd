"""A stand-in for a GPU, which finds on a CPU the mistakes that only a GPU would show.

The device is `cpu:1`. torch computes there as on any CPU and forgets the index, so each storage is marked instead, and
marks pass from an operation's inputs to its outputs. Branches on `is_cuda` or `device.type`, the inside of an operator,
compiled code and the FSDPs are out of its reach.
"""

import contextlib
import sys
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mimotrain.pgroups import world
from mimotrain.pgroups.cpu import layer as cpu_layer
from mimotrain.pgroups.cpu import view as cpu_view

DEVICE = torch.device("cpu", 1)

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ANY_DEVICES = {aten._has_compatible_shallow_copy_type, aten.is_same_size}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ShadowDevice:
    """Collects findings, each as "operation at file:line", with the number of times that it happened."""

    def __init__(self):
        self.mixes = Counter()
        """Operations that a GPU would refuse."""
        self.syncs = Counter()
        """Places where the host would wait for the device, or for other hosts."""
        self.host_groups = set()
        self.calling_on_device = None
        """Whether the torch function that is running works on the device. None outside of one."""

    def mix(self, operation):
        self.mixes[f"{operation} at {_source_lines()}"] += 1

    def sync(self, operation):
        self.syncs[f"{operation} at {_source_lines()}"] += 1

    @contextlib.contextmanager
    def installed(self):
        """Makes this rank train on the shadow device."""
        cpu_layer.install_cpu_layer()
        functions, real_device = _Functions(self), torch._C.TensorBase.device
        new_group, run_backward = dist.new_group, torch.autograd._engine_run_backward
        training_device, wait = world.training_device, dist.Work.wait

        def noting_host_groups(*args, **kwargs):
            group = new_group(*args, **kwargs)
            if kwargs.get("backend") == "gloo" and isinstance(group, dist.ProcessGroup):
                self.host_groups.add(group.group_name)
            return group

        def watched_backward(*args, **kwargs):
            with functions:  # torch leaves a mode while it runs a function, and `backward` is one.
                return run_backward(*args, **kwargs)

        def unwatched_wait(*args, **kwargs):
            with torch._C._DisableTorchDispatch():  # gloo copies some results out of buffers of its own.
                return wait(*args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            for name, module in list(sys.modules.items()):
                if name.startswith("mimotrain.") and vars(module).get("training_device") is training_device:
                    patch.setattr(module, "training_device", lambda: DEVICE)
            patch.setattr(cpu_view, "CPU", DEVICE)
            patch.setattr(cpu_view.torch_view.cuda, "synchronize", lambda device=None: self.sync("synchronize"))
            patch.setattr(cpu_view.torch_view.cuda.Event, "synchronize", lambda event: self.sync("synchronize"))
            patch.setattr(Tensor, "device", property(lambda t: DEVICE if on_device(t) else real_device.__get__(t)))
            patch.setattr(Tensor, "cuda", lambda t, device=None, **kwargs: t.to(DEVICE, **kwargs))
            patch.setattr(dist, "new_group", noting_host_groups)
            patch.setattr(dist.Work, "wait", unwatched_wait)
            patch.setattr(token_dispatcher, "maybe_move_tensor_to_cpu", _copy_to_host)
            patch.setattr(torch.autograd, "_engine_run_backward", watched_backward)
            with functions, _Operators(self):
                yield self


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_shadow_device", False)


def _place(values, device):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(values):
            tensor.untyped_storage().on_shadow_device = device
    return values


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_shadow(device):
    return str(device) == str(DEVICE)


def _copy_to_host(tensor, as_numpy=False, record_stream=False):
    """How megatron-core's router fetches its counts on a GPU, before it waits for them once."""
    if not isinstance(tensor, Tensor):
        return tensor
    tensor = tensor.to("cpu", non_blocking=True)
    return tensor.numpy() if as_numpy else tensor


def _source_lines():
    """The innermost two callers outside of torch and the stand-ins."""
    hidden = (str(Path(torch.__file__).parent), __file__, cpu_view.__file__, cpu_layer.__file__)
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    lines = [f"{'/'.join(Path(file).parts[-2:])}:{line}" for file, line in frames if not file.startswith(hidden)]
    return " from ".join(lines[:2])


class _Functions(TorchFunctionMode):
    """Sees calls as Python makes them: the device that they ask for, and the reads that reach no operator."""

    def __init__(self, shadow):
        super().__init__()
        self._shadow = shadow

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name, shadow = kwargs or {}, getattr(func, "__name__", ""), self._shadow
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        if name == "cpu":
            return self._to(args[0], "cpu")
        if name == "to":
            return self._to(*args, **kwargs)
        if name == "type_as":
            return self._to(*args)
        if name == "as_tensor" and isinstance(args[0], Tensor):
            return self._to(*args, **kwargs)

        reads_device, asked = any(map(on_device, _tensors((args, kwargs)))), kwargs.get("device")
        device = reads_device if asked is None else _is_shadow(asked)
        if name == "tolist" and reads_device:
            shadow.sync(name)
        if name in ("numpy", "__array__", "pin_memory") and reads_device:
            shadow.mix(name)
        outer, shadow.calling_on_device = shadow.calling_on_device, device
        try:
            result = func(*args, **kwargs)
        finally:
            shadow.calling_on_device = outer
        if name in ("tensor", "as_tensor", "new_tensor"):
            if (device or reads_device) and not (device and isinstance(args[-1], Tensor) and on_device(args[-1])):
                shadow.sync(f"blocking copy in {name}")
            return _place(result.clone(), device)
        return _place(result, device) if asked is not None and name != "_parse_to" else result

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        asked, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        device = on_device(tensor) if asked is None or tensor.is_meta else _is_shadow(asked)
        if tensor.is_meta or (asked is not None and asked.type == "meta"):
            return tensor.to(*args, **kwargs)
        moves = device != on_device(tensor)
        if moves and not non_blocking:
            self._shadow.sync(f"blocking copy to the {'device' if device else 'host'}")
        memory_format = memory_format or torch.preserve_format
        return _place(tensor.to(dtype or tensor.dtype, copy=copy or moves, memory_format=memory_format), device)


class _Operators(TorchDispatchMode):
    """Sees every operator, those of the backward pass and the collectives too."""

    def __init__(self, shadow):
        super().__init__()
        self._shadow = shadow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, inputs = kwargs or {}, _tensors((args, kwargs))
        with torch._C.DisableTorchFunction():
            if func.namespace == "c10d":
                self._check_collective(func, args, inputs)
                return func(*args, **kwargs)
            device = any(map(on_device, inputs))
            if device:
                self._check(func, args, kwargs, inputs)
            elif not inputs:  # Inside torch, a new tensor goes where its neighbours are.
                device = self._shadow.calling_on_device
                device = torch._C._current_graph_task_id() != -1 if device is None else device
            if _is_shadow(kwargs.get("device")):  # A few operators would keep the index, and autograd compares it.
                device, kwargs = True, kwargs | {"device": torch.device("cpu")}
            result = func(*args, **kwargs)
            if device:
                given = {id(tensor.untyped_storage()) for tensor in inputs}
                _place([tensor for tensor in _tensors(result) if id(tensor.untyped_storage()) not in given], True)
            return result

    def _check(self, func, args, kwargs, inputs):
        """Judges an operator that has an input on the device by CUDA's rules."""
        shadow, operator = self._shadow, func.overloadpacket
        if operator is aten.copy_:
            if on_device(args[0]) != on_device(args[1]) and not (args[2:] and args[2]):
                shadow.sync("blocking copy_")
        elif operator in _INDEXING and not on_device(args[0]):
            shadow.mix(func)
        elif operator in _INDEXING:
            indices, values = _tensors(args[1]), _tensors(args[2:])
            masks = any(index.dtype == torch.bool for index in indices)
            fills = len(indices) == 1 and values and values[0].numel() == 1 and not on_device(values[0])
            if not all(map(on_device, indices)):
                shadow.sync(f"{func} with indices on the host")
            elif masks and not fills:  # torch turns `x[mask] = number` into masked_fill_.
                shadow.sync(f"{func} with a mask")
            if any(value.dim() and not on_device(value) for value in values):
                shadow.mix(func)
        elif operator not in _ANY_DEVICES:
            # A single number on the host may be an operand, but not the place of the result.
            written = inputs[:1] if func._schema.is_mutable else []
            if not all(map(on_device, [*written, *(tensor for tensor in inputs if tensor.dim())])):
                shadow.mix(func)
            if _DATA_DEPENDENT.intersection(func.tags) and kwargs.get("output_size") is None:
                shadow.sync(func)

    def _check_collective(self, func, args, inputs):
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if group.group_name in self._shadow.host_groups:
            self._shadow.sync(f"{func} between hosts")
        elif "barrier" in str(func) or any(name.endswith(("_object", "_object_list")) for name in callers):
            self._shadow.sync(func)  # torch itself takes these to the device and back.
        elif not all(map(on_device, inputs)):
            self._shadow.mix(func)
