"""A view of `torch` in which "cuda" means the CPU and "nccl" means gloo."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh

CPU = torch.device("cpu")


class _View(ModuleType):
    """A module with a few names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        # Copied so that look-ups cost nothing extra; __getattr__ finds what torch loads lazily.
        vars(self).update(vars(module), _viewed=module, **replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


class _NoOpStream:
    """A stream or an event. Work on the CPU is done when its call returns, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any, **kwargs: Any) -> "_NoOpStream":
        return self

    record = record_event = synchronize = wait = wait_event = wait_stream = __enter__ = _nothing

    def __exit__(self, *exception: object) -> None:
        pass

    def query(self) -> bool:
        return True


def _is_cuda(device: object) -> bool:
    return str(device).startswith("cuda")


class _DeviceType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return CPU if args and _is_cuda(args[0]) else torch.device(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device=CPU if _is_cuda(device) else device, **kwargs)

    return make


def _all_to_all_single(
    output: torch.Tensor, input: torch.Tensor, output_split_sizes: Any = None, input_split_sizes: Any = None, **kw: Any
) -> Any:
    def as_list(sizes: Any) -> list[int] | None:
        return None if sizes is None else [int(size) for size in sizes]

    return dist.all_to_all_single(output, input, as_list(output_split_sizes), as_list(input_split_sizes), **kw)


def _all_gather(outputs: list[torch.Tensor], input: torch.Tensor, group: Any = None, **kw: Any) -> Any:
    if all(output.shape == input.shape for output in outputs):
        return dist.all_gather(outputs, input, group, **kw)
    # NCCL gathers tensors of different sizes, as experts under tensor parallelism need. gloo does not.
    outputs[group.rank()].copy_(input)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def get_rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


class CpuDeviceMesh:
    """Stands in for `DeviceMesh` where megatron-core builds one from groups."""

    @staticmethod
    def from_group(group: Any, device_type: str, **kwargs: Any) -> DeviceMesh:
        return DeviceMesh.from_group(group, "cpu", **kwargs)


_STREAM = _NoOpStream()
dist_view = _View(dist, all_gather=_all_gather, all_to_all_single=_all_to_all_single)
torch_view = _View(
    torch,
    device=_DeviceType("device", (), {}),
    distributed=dist_view,
    cuda=_View(
        torch.cuda,
        # A job on the CPU takes the same paths whether or not its machine has a GPU.
        is_available=lambda: False,
        is_initialized=lambda: False,
        device_count=lambda: 0,
        current_device=lambda: CPU,
        current_stream=lambda device=None: _STREAM,
        default_stream=lambda device=None: _STREAM,
        Stream=_NoOpStream,
        Event=_NoOpStream,
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in ("arange", "empty", "full", "ones", "tensor", "zeros")},
)
