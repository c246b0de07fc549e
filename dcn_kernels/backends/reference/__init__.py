"""Every op in plain PyTorch: the definition that the fused backends are checked against.

Each function takes the op's tensors, then its options. Images are channels last, `[T, N, H, W, C]`, and convolution
weights are `[T, kh, kw, O, C]`.
"""
