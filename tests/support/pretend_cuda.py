"""A pretend CUDA card: the CPU's arithmetic, under CUDA's rules for devices, autocast and memory.

A tensor is on the card if its storage is in the card's memory. `install` patches torch for good,
so it needs a process of its own: use the `card` fixture of `support.cards`.

It runs no CUDA kernel and has no streams. Its memory holds the tensors that Python sees, without
a kernel's workspace or the temporaries of a backward pass.
"""

import threading
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MODELS = {"ampere": ("Pretend A100", 8, 0, 40), "t4": ("Pretend T4", 7, 5, 15)}
_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_MIXED = "Expected all tensors to be on the same device, but found cuda:0 and cpu"
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_MOVES = {"to", "cuda", "cpu", "type_as"}
_TAKE_ANY_DEVICE = {
    *("copy_", "view_as", "expand_as", "reshape_as", "is_set_to", "is_same_size"),
    *("_has_compatible_shallow_copy_type", "_pack_padded_sequence", "_pad_packed_sequence"),
}
# CUDA's autocast runs these in fp32, and the CPU's does not.
_AUTOCAST_TO_FP32 = {
    *("softmax", "log_softmax", "layer_norm", "group_norm", "normalize", "cosine_similarity"),
    *("sum", "cumsum", "logsumexp", "norm", "exp", "log", "log1p", "pow", "rsqrt", "softplus"),
}


class _Memory:
    def __init__(self):
        self.limit = self.allocated = self.peak = 0
        self._storages = {}

    def holds(self, tensor):
        return id(_storage(tensor)) in self._storages

    def take(self, result):
        """Put a function's result on the card, and return it."""
        for tensor in _tensors_in([result]):
            storage = _storage(tensor)
            if storage is None or tensor.is_meta or id(storage) in self._storages:
                continue
            size = storage.nbytes()
            if self.allocated + size > self.limit:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            self._storages[id(storage)] = weakref.ref(storage, self._freeing(id(storage), size))
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
        return result

    def reset_peak(self):
        self.peak = self.allocated

    def _freeing(self, key, size):
        def free(_):
            del self._storages[key]
            self.allocated -= size

        return free


memory = _Memory()
properties = SimpleNamespace(multi_processor_count=40)


def become(model):
    """Make the card an `ampere` or a `t4`."""
    properties.name, properties.major, properties.minor, gibibytes = _MODELS[model]
    set_total_memory(gibibytes * 2**30)
    memory.reset_peak()


def set_total_memory(size):
    properties.total_memory = memory.limit = int(size)


def install():
    """Make torch see one CUDA card, in every thread from now on."""
    import torch._dynamo  # On import it lists torch's functions, and probes CUDA if there is one.
    from torch.utils import checkpoint

    become("ampere")
    for name, function in _cuda_functions().items():
        setattr(torch.cuda, name, function)
    torch._C._cuda_clearCublasWorkspaces = _do_nothing
    torch.backends.cudnn.enabled = False
    torch.backends.mkldnn.enabled = False  # Its half-precision kernels differ from CPU to CPU.
    torch.Generator = _AnyGenerator
    Tensor.pin_memory = lambda tensor: tensor.clone()
    torch.optim.Optimizer._accelerator_graph_capture_health_check = _do_nothing
    # By default it also compares devices, in a hook where the rules are off.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda one: {"shape": one.shape}
    threading.Thread.start = _start_under_the_rules
    _Rules().__enter__()


def _do_nothing(*args, **kwargs):
    return None


class _DeviceGuard(nullcontext):
    pass


def _cuda_functions():
    idle = ("init", "set_device", "synchronize", "empty_cache", "manual_seed", "manual_seed_all")
    answers = {
        **dict.fromkeys((*idle, "set_rng_state", "set_rng_state_all"), _do_nothing),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": lambda: properties,
        "get_device_name": lambda: properties.name,
        "get_device_capability": lambda: (properties.major, properties.minor),
        "get_rng_state": torch.get_rng_state,  # The card draws from the CPU's generator.
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "mem_get_info": lambda: (
            properties.total_memory - memory.allocated,
            properties.total_memory,
        ),
        "memory_allocated": lambda: memory.allocated,
        "memory_reserved": lambda: memory.allocated,
        "max_memory_allocated": lambda: memory.peak,
        "max_memory_reserved": lambda: memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
    }

    def on_any_device(answer):
        return lambda *args, **kwargs: answer()

    def is_bf16_supported(including_emulation=True):
        return including_emulation or properties.major >= 8

    def set_per_process_memory_fraction(fraction, device=None):
        memory.limit = int(fraction * properties.total_memory)

    return {name: on_any_device(answer) for name, answer in answers.items()} | {
        "device": _DeviceGuard,
        "is_bf16_supported": is_bf16_supported,
        "set_per_process_memory_fraction": set_per_process_memory_fraction,
    }


_start = threading.Thread.start


def _start_under_the_rules(thread):
    """A torch function mode holds in one thread only."""
    run = thread.run

    def run_under_the_rules():
        del thread.run
        with _Rules():
            run()

    thread.run = run_under_the_rules
    _start(thread)


_CpuGenerator = torch.Generator


class _CardGenerator(_CpuGenerator):
    device = _CUDA


class _EitherGenerator(type):
    def __call__(cls, device="cpu"):
        return _CardGenerator() if _is_cuda(device) else _CpuGenerator(device)

    def __instancecheck__(cls, one):
        return isinstance(one, _CpuGenerator)


class _AnyGenerator(metaclass=_EitherGenerator):
    pass


class _Rules(TorchFunctionMode):
    """Sees every call of torch, runs it on the CPU, and raises where CUDA would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return _attribute(function, *args)
        if name in ("__set__", "_parse_to", "device"):
            return function(*args, **kwargs)
        if name == "backward":
            with self:  # Activation checkpointing runs parts of the model again.
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if name in _MOVES and isinstance(args[0], Tensor):
            return _move(name, *args, **kwargs)
        tensors = _tensors_in([*args, *kwargs.values()])
        if kwargs.get("device") is not None:
            return _create(function, tensors, args, kwargs)
        on_card = _runs_on_card(name, tensors, args)
        _check_generator(kwargs, on_card)
        if not on_card:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu().")
        return _compute(function, name, args, kwargs)


def _attribute(getter, tensor, *rest):
    value = getter(tensor, *rest)
    field = getattr(getter.__self__, "__name__", "")
    if field not in ("device", "is_cuda", "is_cpu", "grad") or not memory.holds(tensor):
        return value
    if field == "grad":
        return memory.take(value)
    return {"device": _CUDA, "is_cuda": True, "is_cpu": False}[field]


def _move(name, tensor, *args, copy=False, **kwargs):
    dtype = layout = None
    if name in ("cuda", "cpu"):
        device = torch.device(name)
    elif args and isinstance(args[0], Tensor):
        device, dtype = _CUDA if memory.holds(args[0]) else args[0].device, args[0].dtype
    else:
        args = [_CUDA if type(one) is int else one for one in args]
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    was_on_card = memory.holds(tensor)
    to_card = was_on_card if device is None else _is_cuda(device)
    moved = Tensor.to(  # A subclass may have its own, which called this.
        tensor,
        _CPU if to_card else device,
        dtype,
        copy=copy or to_card != was_on_card,
        memory_format=layout or torch.preserve_format,
    )
    return memory.take(moved) if to_card else moved


def _create(function, tensors, args, kwargs):
    """Run a function that is told on which device to put its result."""
    on_card = _is_cuda(kwargs["device"])
    _check_generator(kwargs, on_card)
    result = function(*args, **(kwargs | {"device": _CPU} if on_card else kwargs))
    if any(result is one for one in tensors) and memory.holds(result) != on_card:
        result = result.clone()  # `as_tensor` saw no need to copy.
    return memory.take(result) if on_card else result


def _runs_on_card(name, tensors, args):
    """Say where a function runs, and raise if its tensors may not meet."""
    elsewhere = [one for one in tensors if not memory.holds(one)]
    if len(elsewhere) == len(tensors):
        return False
    if name in _TAKE_ANY_DEVICE or name.startswith("new_"):
        return memory.holds(tensors[0])
    # The gradients that a backward pass hands to Python code were made out of the rules' sight.
    if not elsewhere or torch._C._current_graph_task_id() != -1:
        return True
    if name in ("__getitem__", "__setitem__"):
        return _check_indexing(*args)
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    # A CPU scalar may be an operand, but not the destination.
    strays = [one for one in elsewhere if one.dim() or (in_place and one is tensors[0])]
    if strays and name not in ("tensor", "as_tensor", "asarray"):
        raise RuntimeError(f"{_MIXED}: {name} got a CPU tensor of shape {tuple(strays[0].shape)}")
    return True


def _check_indexing(tensor, index, value=None):
    on_card = memory.holds(tensor)
    indices = [one for one in _tensors_in([index]) if one.dim()]
    if not on_card and any(map(memory.holds, indices)):
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    # Assigning to a slice is a copy, which may cross devices.
    scatters = (indices or isinstance(index, list)) and isinstance(value, Tensor) and value.dim()
    if scatters and memory.holds(value) != on_card:
        raise RuntimeError(f"{_MIXED}: index_put")
    return on_card


def _check_generator(kwargs, on_card):
    generator = kwargs.get("generator")
    if generator is not None and (type(generator) is _CardGenerator) != on_card:
        raise RuntimeError("Expected a generator on the same device as the tensor")


def _compute(function, name, args, kwargs):
    half = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    if half and name == "binary_cross_entropy":
        raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast.")
    if half and name == "conv2d":  # In fp16, most CPUs would take many times as long.
        args = [_as(torch.float32, _as(half, one)) for one in args]
        with _cpu_autocast(None):
            return memory.take(function(*args, **kwargs).to(half))
    if half and name in _AUTOCAST_TO_FP32:
        args = [_as(torch.float32, one) for one in args]
        kwargs = {key: _as(torch.float32, one) for key, one in kwargs.items()}
    elif not half and _uses_tf32(name):
        args = [*map(_rounded_to_tf32, args[:2]), *args[2:]]
    with _cpu_autocast(half):
        return memory.take(function(*args, **kwargs))


def _as(dtype, value):
    """Cast as autocast does, which leaves fp64 and integers alone."""
    is_eligible = isinstance(value, Tensor) and value.dtype in _AUTOCAST_DTYPES
    return value.to(dtype) if is_eligible else value


def _uses_tf32(name):
    """Since Ampere, fp32 convolutions run in TF32 by default, and matrix products on request."""
    if properties.major < 8 or name not in ("conv2d", "linear", "matmul"):
        return False
    backend = torch.backends.cudnn.conv if name == "conv2d" else torch.backends.cuda.matmul
    return backend.fp32_precision == "tf32"


def _rounded_to_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    exact = tensor.detach()
    rounded = ((exact.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
    return tensor + (rounded - exact)  # The gradient passes through.


@contextmanager
def _cpu_autocast(half):
    """`torch.autocast` would cost more than most calls do."""
    enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", half is not None)
    torch.set_autocast_dtype("cpu", half or dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # As in transformers' masks.
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found
