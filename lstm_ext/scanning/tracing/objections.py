"""Operations that a step may not have, since repeating its recording would not repeat them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lstm_ext.scanning.tracing.operators import Operator
from lstm_ext.scanning.tracing.writes import has_storage, shares_storage

if TYPE_CHECKING:
    from lstm_ext.scanning.tracing.recorder import Recorder


def objection(
    recorder: "Recorder", operator: Operator, args: Any, kwargs: Any, depends: bool
) -> str:
    """What follows the operator's name in the warning, or nothing. It has not run yet."""
    is_entered = depends or operator.is_random
    if is_entered and operator.functional is None:
        return "writes to an argument in a way that cannot be followed"
    for target in operator.written(args, kwargs):
        if why := _to_a_write(recorder, target, is_entered):
            return why
    if "batch_norm" in operator.name and args[3] is not None and args[5] is True:
        return "updates its running statistics at every step"
    if operator.is_random and not depends:
        read = args[operator.takes_only_shape :]
        if any(isinstance(given, Tensor) and given.requires_grad for given in read):
            return "is random and has a gradient"
    # The shape of an indexed tensor depends on values only where the index is a mask.
    by_position = operator.name == "index" and all(t is None or t.itemsize > 1 for t in args[1])
    is_read = depends and operator.reads_values and not by_position
    return "reads a value that changes from step to step" if is_read else ""


def _to_a_write(recorder: "Recorder", tensor: Tensor, is_entered: bool) -> str:
    if not has_storage(tensor):
        return "changes a sparse tensor or a tensor subclass"
    if not recorder.depends(tensor):
        if not shares_storage(tensor, recorder.made):
            return "changes a tensor that the step did not make"
        if shares_storage(tensor, recorder.invariants.values()):
            return "changes a tensor that the step has already used"
        is_hidden = is_entered and tensor.requires_grad
    elif shares_storage(tensor, recorder.arguments):
        return "changes the input or the state in place"
    else:
        ref = recorder.read(tensor)
        has_no_gradient = ref.entry in recorder.without_history and not torch.is_grad_enabled()
        is_hidden = recorder.differentiates and ref.detached and not has_no_gradient
    return "writes in place where its gradient cannot be followed" if is_hidden else ""
