"""Python imports this as it starts, because lstm_ext.run put its folder on PYTHONPATH."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

HERE = Path(__file__).parent


def enable(package: ModuleType) -> None:
    package.enable()
    if os.environ.get("LSTM_EXT_REPORT"):
        importlib.import_module("lstm_ext.diagnostics.report").start()


def enable_when_torch_is_imported() -> None:
    import wrapt

    sys.path.append(str(HERE.parents[2]))  # a checkout need not be installed
    # Two hooks, since the program may be importing torch by way of lstm_ext.
    wrapt.register_post_import_hook(lambda _: importlib.import_module("lstm_ext"), "torch")
    wrapt.register_post_import_hook(enable, "lstm_ext")


def run_the_sitecustomize_that_this_hides() -> None:
    sys.path[:] = [path for path in sys.path if path != str(HERE)]
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = this


if os.environ.get("LSTM_EXT_RUN") == sys.prefix:  # another environment may lack the package
    enable_when_torch_is_imported()
run_the_sitecustomize_that_this_hides()
