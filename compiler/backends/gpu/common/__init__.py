"""What all the families of GPU kernels share."""
