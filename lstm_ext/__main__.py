"""Trains a model with nn.LSTM and with FusedLSTM, or checks the kernels on this machine."""

import argparse
import sys

from lstm_ext import check
from lstm_ext.core.version import __version__
from lstm_ext.diagnostics import demo


def main() -> None:
    parser = argparse.ArgumentParser("python -m lstm_ext", description=__doc__)
    purpose = "run every kernel family against the reference, and time it beside nn.LSTM"
    parser.add_argument("--check", action="store_true", help=purpose)
    parser.add_argument("--version", action="version", version=f"lstm_ext {__version__}")
    if parser.parse_args().check:
        sys.exit(0 if check.main() else 1)
    demo.main()


if __name__ == "__main__":
    main()
