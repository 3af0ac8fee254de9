"""Arrays as users bring them, on the CPU or a GPU: Tensor, TensorList, ArgValue and DLPack."""
