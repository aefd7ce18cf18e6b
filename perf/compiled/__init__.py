"""What the compilers make of the GPU kernels, and how long they take."""
