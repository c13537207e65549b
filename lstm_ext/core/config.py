"""What a stack of layers is: its sizes, its options and its weights."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lstm_ext.core.cells import KINDS, LSTM, CellKind


class Config(NamedTuple):
    """Sizes and options of a stack of layers. Everything reads and writes the fields by name."""

    input_size: int
    hidden_size: int
    proj_size: int = 0
    num_layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    batch_first: bool = False
    is_cell: bool = False  # one step, with no time axis and no layer axis
    kind: int = LSTM  # an index into cells.KINDS
    reverse: bool = False
    peephole: bool = False
    forget_gate: bool = True
    layer_norm: bool = False
    save_memory: bool = False
    training: bool = True
    recurrent_dropout: float = 0.0  # the two rates are zero outside training
    dropout: float = 0.0


class Weights(NamedTuple):
    """The parameters of one direction of one layer, named and shaped as in torch's layers."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None
    weight_ph: Tensor | None = None
    weight_ln_ih: Tensor | None = None
    weight_ln_hh: Tensor | None = None
    weight_ln_c: Tensor | None = None
    bias_ln_c: Tensor | None = None


State = tuple[Tensor, Tensor]

BIAS_FIELDS = ["bias_ih", "bias_hh"]
LAYER_NORM_FIELDS = ["weight_ln_ih", "weight_ln_hh", "weight_ln_c", "bias_ln_c"]


def cell_kind(config: Config) -> CellKind:
    return KINDS[config.kind]


def directions(config: Config) -> int:
    return 2 if config.bidirectional else 1


def output_size(config: Config) -> int:
    """The width of one direction's h."""
    return config.proj_size if config.proj_size > 0 else config.hidden_size


def layer_input_size(config: Config, layer: int) -> int:
    return directions(config) * output_size(config) if layer else config.input_size


def weight_fields(config: Config) -> list[str]:
    """The fields of Weights that are present. Flat weights repeat them for each direction."""
    return (
        ["weight_ih", "weight_hh"]
        + BIAS_FIELDS * config.bias
        + ["weight_hr"] * (config.proj_size > 0)
        + ["weight_ph"] * config.peephole
        + LAYER_NORM_FIELDS * config.layer_norm
    )


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Each flat weight's parameter name and shape, in order."""
    hidden, output = config.hidden_size, output_size(config)
    gates, fields = cell_kind(config).weight_blocks * hidden, weight_fields(config)
    named = {}
    for layer in range(config.num_layers):
        shapes = {
            "weight_ih": (gates, layer_input_size(config, layer)),
            "weight_hh": (gates, output),
            "weight_hr": (output, hidden),
            "weight_ph": (3 * hidden,),
            "weight_ln_c": (hidden,),
            "bias_ln_c": (hidden,),
        }
        for direction in range(directions(config)):
            suffix = "" if config.is_cell else f"_l{layer}{'_reverse' * direction}"
            named.update({field + suffix: shapes.get(field, (gates,)) for field in fields})
    return named


def group_weights(config: Config, flat: Sequence[Tensor]) -> list[Weights]:
    fields = weight_fields(config)
    return [
        Weights(**{field: flat[start + offset] for offset, field in enumerate(fields)})
        for start in range(0, len(flat), len(fields))
    ]


def extensions(config: Config) -> list[str]:
    """The options in use that change results and that torch's layers lack."""
    used = {
        "reverse": config.reverse,
        "peephole": config.peephole,
        "forget_gate": not config.forget_gate,
        "layer_norm": config.layer_norm,
        "recurrent_dropout": config.recurrent_dropout > 0,
    }
    return [name for name, is_used in used.items() if is_used]
