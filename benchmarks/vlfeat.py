"""VLFeat's C library, through ctypes. HOPOOL_VLFEAT names the library if it is not on the system's path."""

import ctypes as ct
import ctypes.util
import os
from functools import cache

import numpy as np

FLOAT = 1
FISHER_IMPROVED = 3
FISHER_FAST = 4
VLAD_SQUARE_ROOT = 2
L2_DISTANCE = 1
vl_size = ct.c_ulonglong


class DenseSiftFilter(ct.Structure):
    """The leading fields of VlDsiftFilter. Its setters are inline functions, which the library does not export."""

    _fields_ = (
        *((name, ct.c_int) for name in ("width", "height", "step_x", "step_y", "min_x", "min_y", "max_x", "max_y")),
        ("geometry", ct.c_int * 5),
        ("flat_window", ct.c_int),
        ("window_size", ct.c_double),
        ("n_frames", ct.c_int),
        ("length", ct.c_int),
        ("frames", ct.POINTER(ct.c_double)),
        ("descriptors", ct.POINTER(ct.c_float)),
    )


def find_library():
    return os.environ.get("HOPOOL_VLFEAT") or ctypes.util.find_library("vl")


@cache
def load_library():
    vl = ct.CDLL(find_library())
    vl.vl_dsift_new_basic.restype = ct.POINTER(DenseSiftFilter)
    vl.vl_gmm_new.restype = vl.vl_kmeans_new.restype = ct.c_void_p
    for getter in (vl.vl_gmm_get_priors, vl.vl_gmm_get_means, vl.vl_gmm_get_covariances):
        getter.restype = ct.POINTER(ct.c_float)
    vl.vl_set_num_threads(vl_size(1))
    return vl


def get_pointer(array, dtype=np.float32):
    return np.ascontiguousarray(array, dtype).ctypes.data_as(ct.c_void_p)


def compute_dense_sift(grey, steps, radii):
    """Return (descriptors, centres, contrasts), computed with the flat window on hopool's grid."""
    vl = load_library()
    height, width = grey.shape
    values, frames = [], []
    for step, radius in zip(steps, radii, strict=True):
        cell = radius // 2
        handle = vl.vl_dsift_new_basic(width, height, step, cell)
        sift = handle.contents
        sift.flat_window, sift.min_x, sift.min_y = 1, cell // 2, cell // 2
        sift.max_x, sift.max_y = width - cell + cell // 2, height - cell + cell // 2
        vl.vl_dsift_process(handle, get_pointer(grey))
        values.append(np.ctypeslib.as_array(sift.descriptors, (sift.n_frames, 128)).copy())
        frames.append(np.ctypeslib.as_array(sift.frames, (sift.n_frames, 4)).copy())
        vl.vl_dsift_delete(handle)
    return np.concatenate(values), np.concatenate(frames)[:, :2], np.concatenate(frames)[:, 3]


def encode_fisher_vector(x, weights, means, variances, flags=FISHER_IMPROVED):
    vector = np.empty(2 * means.size, np.float32)
    shape = vl_size(means.shape[1]), vl_size(len(means))
    mixture = get_pointer(means), *shape, get_pointer(variances), get_pointer(weights)
    load_library().vl_fisher_encode(get_pointer(vector), FLOAT, *mixture, get_pointer(x), vl_size(len(x)), flags)
    return vector


def encode_vlad(x, words):
    """Return the L2-normalised VLAD with signed square roots, using VLFeat's exact assignment."""
    vl = load_library()
    shape = vl_size(words.shape[1]), vl_size(len(words))
    kmeans = ct.c_void_p(vl.vl_kmeans_new(FLOAT, L2_DISTANCE))
    vl.vl_kmeans_set_centers(kmeans, get_pointer(words), *shape)
    nearest = np.empty(len(x), np.uint32)
    vl.vl_kmeans_quantize(kmeans, get_pointer(nearest, np.uint32), None, get_pointer(x), vl_size(len(x)))
    vl.vl_kmeans_delete(kmeans)
    assignments = np.zeros((len(x), len(words)), np.float32)
    vector = np.empty(words.size, np.float32)
    assignments[np.arange(len(x)), nearest] = 1
    data = get_pointer(x), vl_size(len(x)), get_pointer(assignments)
    vl.vl_vlad_encode(get_pointer(vector), FLOAT, get_pointer(words), *shape, *data, VLAD_SQUARE_ROOT)
    return vector


def fit_mixture(x, n_components, iterations):
    """Return (weights, means, variances) after `iterations` EM steps from VLFeat's default initialisation."""
    vl = load_library()
    gmm = ct.c_void_p(vl.vl_gmm_new(FLOAT, vl_size(x.shape[1]), vl_size(n_components)))
    vl.vl_gmm_set_max_num_iterations(gmm, vl_size(iterations))
    vl.vl_gmm_cluster(gmm, get_pointer(x), vl_size(len(x)))
    shape = (n_components, x.shape[1])
    getters = (vl.vl_gmm_get_priors, shape[:1]), (vl.vl_gmm_get_means, shape), (vl.vl_gmm_get_covariances, shape)
    mixture = [np.ctypeslib.as_array(getter(gmm), extent).copy() for getter, extent in getters]
    vl.vl_gmm_delete(gmm)
    return mixture
