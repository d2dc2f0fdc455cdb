"""Special functions, segment reductions, top-k and Fourier transforms."""

# ruff: noqa: F401
from keras_gpubackend.src.ops.math.fourier import (
    _get_complex_tensor_from_tuple,
    fft,
    fft2,
    ifft2,
    irfft,
    rfft,
)
from keras_gpubackend.src.ops.math.reductions import (
    cdist,
    in_top_k,
    logsumexp,
    segment_max,
    segment_min,
    segment_prod,
    segment_sum,
    top_k,
)
from keras_gpubackend.src.ops.math.signal import extract_sequences, istft, stft
from keras_gpubackend.src.ops.math.special import erf, erfc, erfinv, gammainc, lgamma, logdet, rsqrt
