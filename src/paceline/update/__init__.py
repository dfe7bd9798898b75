"""One gradient step, and the ways to run it: eagerly, natively, through Inductor, or as a CUDA graph."""
