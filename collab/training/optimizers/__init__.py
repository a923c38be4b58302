"""1-bit Adam, 0/1 Adam and 1-bit LAMB. `base` has the step that they share."""
