"""What the host needs to launch a plan."""

from typing import NamedTuple


class Geometry(NamedTuple):
    """csrc/cuda/program.h has the same fields."""

    threads: int
    shared_bytes: int
    team_blocks: int
    team_rows: int
    team_slots: int  # of partial sums that a team writes
    fuses_input: bool = False
    own_product: bool = True
    resident: bool = False
    cooperative: bool = False
    teams_at_once: int = 0  # for a cooperative launch
    projects: bool = False  # whether a resident kernel applies W_hr itself, and not folded
    pack_blocks: int = 0  # of `prepare` for each direction; zero if `run` reads the weights itself
    fragment_bytes: int = 0  # for each direction
    wire_bytes: int = 0  # for each team
