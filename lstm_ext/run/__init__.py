"""python -m lstm_ext.run: runs a program under `enable()`."""
