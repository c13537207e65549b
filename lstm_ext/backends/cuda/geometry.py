"""What the host needs to launch a plan."""

from typing import NamedTuple


class Geometry(NamedTuple):
    """csrc/cuda/program.h has the same fields."""

    threads: int
    shared_bytes: int
    group_blocks: int
    group_rows: int
    group_slots: int  # slots of partial sums that a CTA group writes
    fuses_input: bool = False
    own_gemm: bool = True
    persistent: bool = False
    cooperative: bool = False
    groups_at_once: int = 0  # for a cooperative launch
    projects: bool = False  # whether a persistent kernel applies W_hr itself, unfolded
    pack_blocks: int = 0  # that pack a direction's weights; zero if nothing packs them
    fragment_bytes: int = 0  # for each direction
    exchange_bytes: int = 0  # for each CTA group
