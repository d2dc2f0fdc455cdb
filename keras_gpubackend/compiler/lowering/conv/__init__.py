"""Lowering convolutions. `convolution` chooses among the algorithms in the other files."""
