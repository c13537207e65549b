from collections.abc import Sequence

from torch import Tensor

from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.core.config import Config, Rows

_Tensors = Sequence[Tensor | None]

def all_alike(
    model: object, tensors: Sequence[object], shapes: tuple[tuple[int, ...], ...], /
) -> bool: ...
def instruction_sets() -> list[str]: ...
def kernel_sources() -> dict[str, str]: ...

class _Target:
    def forward(
        self, config: Config, rows: Rows, inputs: _Tensors, outputs: _Tensors, saved: _Tensors, /
    ) -> None: ...
    def backward(
        self,
        config: Config,
        rows: Rows,
        inputs: _Tensors,
        y: Tensor | None,
        saved: _Tensors,
        incoming: _Tensors,
        gradients: _Tensors,
        /,
    ) -> None: ...

class CpuTarget(_Target):
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...

class CudaDevice:
    def __init__(self, driver_library: str, index: int, /) -> None: ...
    def enter(self) -> None: ...
    def major(self) -> int: ...
    def minor(self) -> int: ...
    def multiprocessors(self) -> int: ...
    def shared_bytes(self) -> int: ...
    def cooperative(self) -> int: ...

class BlasLibrary:
    def __init__(self, path: str, /) -> None: ...

class Support:
    def __init__(self, device: CudaDevice, cubin: bytes, /) -> None: ...
    def cluster_capacity(self, size: int, /) -> int: ...

class Recurrence:
    def __init__(self, device: CudaDevice, cubin: bytes, geometry: Geometry, /) -> None: ...

class CudaTarget(_Target):
    def __init__(
        self,
        support: Support,
        blas: BlasLibrary,
        first_layer: Recurrence,
        later_layers: Recurrence,
        blas_handle: int,
        exact: bool,
        chunk_bytes: int,
        /,
    ) -> None: ...
