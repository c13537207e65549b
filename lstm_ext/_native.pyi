from collections.abc import Sequence

from torch import Tensor

from lstm_ext.backends.cuda.device import Settings
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.core.call import Call, Rows

_Tensors = tuple[Tensor | None, ...]

def signature(*arguments: object) -> bytes | None: ...
def fingerprint(weights: Sequence[Tensor], /) -> bytes | None: ...
def instruction_sets() -> list[str]: ...
def kernel_sources() -> dict[str, str]: ...

class Target: ...

class WeightStore:
    def __init__(self, int8_addresses: list[int], /) -> None: ...

class Passes:
    def __init__(
        self,
        call: Call,
        weight_fields: list[str],
        input_sizes: list[int],
        saved_parts: dict[str, tuple[int, int]],
        /,
    ) -> None: ...
    def with_weights(self, weights: _Tensors, store: WeightStore, /) -> Passes: ...
    def forward(
        self,
        target: Target,
        rows: Rows | None,
        inputs: _Tensors,
        outputs: _Tensors,
        saved: Tensor | None,
        /,
    ) -> None: ...
    def backward(
        self,
        target: Target,
        rows: Rows | None,
        inputs: _Tensors,
        saved: Tensor,
        incoming: _Tensors,
        gradients: list[Tensor | None],
        last_use: bool,
        /,
    ) -> None: ...

class CpuTarget(Target):
    def __init__(self, instruction_set: str, threads: int, vnni: bool, /) -> None: ...

class LaunchRefused(RuntimeError): ...

class CudaDevice:
    def __init__(self, driver_library: str, index: int, /) -> None: ...
    def enter(self, stream: int, /) -> int: ...
    def identity(self) -> str: ...
    def is_capturing(self, stream: int, /) -> bool: ...
    def wait_for(self, stream: int, /) -> None: ...
    def major(self) -> int: ...
    def minor(self) -> int: ...
    def sm_count(self) -> int: ...
    def shared_bytes(self) -> int: ...
    def cooperative(self) -> int: ...

class BlasLibrary:
    def __init__(self, device: CudaDevice, path: str, /) -> None: ...

class Support:
    def __init__(self, device: CudaDevice, cubin: bytes, /) -> None: ...
    def cluster_capacity(self, size: int, stream: int, /) -> int: ...

class Recurrence:
    def __init__(
        self, device: CudaDevice, cubin: bytes, name: str, geometry: Geometry, /
    ) -> None: ...

class CudaTarget(Target):
    def __init__(
        self,
        support: Support,
        blas: BlasLibrary | None,
        first_layer: Recurrence,
        later_layers: Recurrence,
        stream: int,
        settings: Settings,
        /,
    ) -> None: ...
