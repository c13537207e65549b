"""From one call of a cell to a step program and its operands."""
