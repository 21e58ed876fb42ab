"""GPU kernels. Each operation has a folder: a reference, its kernels and one front function."""
