"""torch.load with weights_only, as its error message tells users to go about it."""

import io
import pkgutil

import torch


def safely_loaded(file):
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if hasattr(file, "seek"):
        file.seek(0)
    with torch.serialization.safe_globals([(pkgutil.resolve_name(name), name) for name in names]):
        return torch.load(file, weights_only=True)


def safely_reloaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return safely_loaded(file)
