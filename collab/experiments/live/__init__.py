"""The live figure: a `Recorder` takes readings on the ranks, and the notebook draws them."""
