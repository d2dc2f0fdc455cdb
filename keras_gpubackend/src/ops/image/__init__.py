"""Image ops. All of them run as kernels, so that augmentation can be part of a compiled model."""

# ruff: noqa: F401
from keras_gpubackend.src.ops.image.color import hsv_to_rgb, rgb_to_grayscale, rgb_to_hsv
from keras_gpubackend.src.ops.image.filters import gaussian_blur, sobel_edges
from keras_gpubackend.src.ops.image.resizing import resize, scale_and_translate
from keras_gpubackend.src.ops.image.warping import (
    affine_transform,
    compute_homography_matrix,
    elastic_transform,
    map_coordinates,
    perspective_transform,
)
