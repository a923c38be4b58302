"""Making sure that ranks are in the same call before any data moves, and explaining if not."""
