"""The notebook's half of each sweep: check the arguments, plan the points, make the result."""
