"""Running a whole training step without Python or autograd: a CUDA graph on a GPU, a replay of its calls on a CPU."""
