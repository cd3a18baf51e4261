"""Kernels for CUDA and Vulkan, from one source. They touch memory only in 32-bit words, and sum in f32."""
