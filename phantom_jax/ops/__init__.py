"""Array operations: layer kernels, augmentation and fold assignment."""
