"""A model of a training step at any link speed and rank count, with sliders for both."""
