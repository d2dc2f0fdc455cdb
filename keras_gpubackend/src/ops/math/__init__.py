"""Special functions, segment reductions, top-k and Fourier transforms."""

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

__all__ = [
    "_get_complex_tensor_from_tuple",
    "cdist",
    "erf",
    "erfc",
    "erfinv",
    "extract_sequences",
    "fft",
    "fft2",
    "gammainc",
    "ifft2",
    "in_top_k",
    "irfft",
    "istft",
    "lgamma",
    "logdet",
    "logsumexp",
    "rfft",
    "rsqrt",
    "segment_max",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "stft",
    "top_k",
]
