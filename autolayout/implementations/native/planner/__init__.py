"""Turn a region of native layers into one call of the library, for each size of input."""
