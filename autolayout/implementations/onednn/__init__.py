"""Convolutions on the CPU through oneDNN. They serve bfloat16, and installs without the native library."""
