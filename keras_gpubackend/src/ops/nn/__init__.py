"""`backend.ops.nn`: the ops of neural networks, as compositions of the primitives."""

# ruff: noqa: F401
from keras_gpubackend.src.ops.nn.activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_shrink,
    hard_sigmoid,
    hard_silu,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_shrink,
    softplus,
    softsign,
    sparse_plus,
    sparse_sigmoid,
    squareplus,
    tanh,
    tanh_shrink,
    threshold,
)
from keras_gpubackend.src.ops.nn.attention import dot_product_attention
from keras_gpubackend.src.ops.nn.convolution import conv, conv_transpose, depthwise_conv, separable_conv
from keras_gpubackend.src.ops.nn.ctc import ctc_decode, ctc_loss
from keras_gpubackend.src.ops.nn.losses import (
    binary_crossentropy,
    categorical_crossentropy,
    multi_hot,
    one_hot,
    psnr,
    sparse_categorical_crossentropy,
)
from keras_gpubackend.src.ops.nn.normalization import (
    batch_normalization,
    layer_normalization,
    moments,
    rms_normalization,
)
from keras_gpubackend.src.ops.nn.patches import depth_to_space, fold, space_to_depth, unfold
from keras_gpubackend.src.ops.nn.pooling import (
    adaptive_average_pool,
    adaptive_max_pool,
    average_pool,
    max_pool,
)
from keras_gpubackend.src.ops.nn.probabilities import log_softmax, softmax, sparsemax
