"""One module for each kind of plot, over a shared frame and shared colours."""
