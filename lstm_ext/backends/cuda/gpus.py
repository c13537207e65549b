"""Properties of common cards, for planning and compiling where there is none.

How SMs group into processing clusters varies from chip to chip; these are typical,
and the H100's were measured.
"""

from lstm_ext.backends.cuda.plan import Gpu


def _clusters(processing_clusters: list[int], largest: int) -> tuple[int, ...]:
    """A thread-block cluster lies within one of the GPU's processing clusters."""
    return tuple(sum(sms // size for sms in processing_clusters) for size in range(2, largest + 1))


GPUS = {
    "T4": Gpu(75, 40, 64 << 10),
    "A100": Gpu(80, 108, 163 << 10),
    "A100 slice": Gpu(80, 14, 163 << 10),
    "RTX 3090": Gpu(86, 82, 99 << 10),
    "L4": Gpu(89, 58, 99 << 10),
    "RTX 4090": Gpu(89, 128, 99 << 10),
    "H100": Gpu(90, 132, 227 << 10, (66, 39, 30, 22, 17, 15, 15, 9, *[7] * 7)),
    "H100 slice": Gpu(90, 16, 227 << 10, _clusters([16], 8)),
    "B200": Gpu(100, 148, 227 << 10, _clusters([20] * 2 + [18] * 6, 16)),
    "RTX 5090": Gpu(120, 170, 99 << 10, _clusters([16] * 8 + [14] * 3, 8)),
}
