"""Plain descriptions of a call, shared by every layer of the package."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor


class Config(NamedTuple):
    """Sizes and options of a stack of layers. csrc/binding.cpp reads the fields by position."""

    input_size: int
    hidden_size: int
    proj_size: int
    num_layers: int
    bidirectional: bool
    bias: bool
    batch_first: bool
    reverse: bool
    peephole: bool
    forget_gate: bool
    save_memory: bool
    is_cell: bool  # one step, with no time axis and no layer axis
    recurrent_dropout: float  # the two rates are zero outside training
    dropout: float


class Rows(NamedTuple):
    """What sets the rows of a batch apart. csrc/binding.cpp reads the fields by position."""

    batch_sizes: Tensor | None  # of packed input, on the CPU
    lengths: Tensor | None  # (B,) int64
    resets: Tensor | None  # (T, B) bool
    keep: Tensor | None  # (layers * directions, B, output size) bool, for recurrent dropout
    batch: int


class Weights(NamedTuple):
    """The parameters of one direction of one layer, named and shaped as in nn.LSTM."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None
    weight_ph: Tensor | None = None


State = tuple[Tensor, Tensor]
Outputs = tuple[Tensor, Tensor, Tensor]  # y, h_n, c_n
# Runs a stack without dropout between its layers. Takes x, h_0, c_0 and the flat weights.
Engine = Callable[[Config, Rows, Tensor, Tensor | None, Tensor | None, Sequence[Tensor]], Outputs]


def directions(config: Config) -> int:
    return 2 if config.bidirectional else 1


def output_size(config: Config) -> int:
    """The width of one direction's h."""
    return config.proj_size if config.proj_size > 0 else config.hidden_size


def layer_input_size(config: Config, layer: int) -> int:
    return directions(config) * output_size(config) if layer else config.input_size


def weight_fields(config: Config) -> list[str]:
    """The fields of Weights that are present. Flat weights repeat them for each direction."""
    present = True, True, config.bias, config.bias, config.proj_size > 0, config.peephole
    return [field for field, wanted in zip(Weights._fields, present, strict=True) if wanted]


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Each flat weight's parameter name and shape, in order."""
    hidden, output = config.hidden_size, output_size(config)
    named = {}
    for layer in range(config.num_layers):
        shapes = {
            "weight_ih": (4 * hidden, layer_input_size(config, layer)),
            "weight_hh": (4 * hidden, output),
            "bias_ih": (4 * hidden,),
            "bias_hh": (4 * hidden,),
            "weight_hr": (output, hidden),
            "weight_ph": (3 * hidden,),
        }
        for side in range(directions(config)):
            suffix = "" if config.is_cell else f"_l{layer}{'_reverse' * side}"
            named.update({field + suffix: shapes[field] for field in weight_fields(config)})
    return named


@lru_cache(maxsize=256)
def flat_weight_shapes(config: Config) -> tuple[tuple[int, ...], ...]:
    return tuple(weight_shapes(config).values())


def group_weights(config: Config, flat: Sequence[Tensor]) -> list[Weights]:
    fields = weight_fields(config)
    return [
        Weights(**{field: flat[start + offset] for offset, field in enumerate(fields)})
        for start in range(0, len(flat), len(fields))
    ]


def state_shapes(config: Config, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of h and c."""
    if config.is_cell:
        return (batch, config.hidden_size), (batch, config.hidden_size)
    count, hidden = config.num_layers * directions(config), config.hidden_size
    return (count, batch, output_size(config)), (count, batch, hidden)


def count_steps(config: Config, rows: Rows, x: Tensor) -> int:
    if rows.batch_sizes is not None:
        return rows.batch_sizes.shape[0]
    return 1 if config.is_cell else x.shape[int(config.batch_first)]


def extensions(config: Config) -> list[str]:
    """The options in use that change results and that torch's LSTM lacks."""
    used = {
        "reverse": config.reverse,
        "peephole": config.peephole,
        "forget_gate": not config.forget_gate,
        "recurrent_dropout": config.recurrent_dropout > 0,
    }
    return [name for name, is_used in used.items() if is_used]
