"""Find the operations that fuse with a convolution or a norm, and read their arguments."""
