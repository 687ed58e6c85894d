"""Higher-order image signatures and classifiers, on a laptop or a Dask cluster."""

# Modules are imported on first use, so that the command starts quickly.
__lazy_modules__ = [
    "hopool.api.collection",
    "hopool.api.runs",
    "hopool.api.scoring",
    "hopool.api.training",
    "hopool.estimators",
    "hopool.execution.dispatch",
    "hopool.job.loading",
    "hopool.methods.coding.aggregators",
    "hopool.methods.coding.sparse_coding",
    "hopool.methods.descriptors.sift",
    "hopool.methods.vocabularies.dictionary",
    "hopool.models.model",
    "hopool.models.results",
    "hopool.models.runs",
    "hopool.store.locks",
]

from hopool.api.collection import duplicates, suggest
from hopool.api.runs import cancel, clean, status
from hopool.api.scoring import encode, evaluate, predict, search
from hopool.api.training import index, inspect, plan, run, submit, sweep
from hopool.errors import RequestError, RunError
from hopool.estimators import KernelClassifier, KernelRegressor, SignatureEncoder
from hopool.execution.dispatch import ExecutionOptions
from hopool.job.loading import load_job
from hopool.methods.coding.aggregators import fisher_vector
from hopool.methods.coding.sparse_coding import sparse_code
from hopool.methods.descriptors.sift import SiftDescriptors, dense_sift
from hopool.methods.vocabularies.dictionary import learn_dictionary
from hopool.models.model import Model
from hopool.models.results import DuplicateCounts, EncodeCounts, Metrics, Plan, PredictCounts, RunMetrics, Suggestions
from hopool.models.runs import Run, load
from hopool.store.locks import Status
from hopool.version import __version__ as __version__

__all__ = [
    "DuplicateCounts",
    "EncodeCounts",
    "ExecutionOptions",
    "KernelClassifier",
    "KernelRegressor",
    "Metrics",
    "Model",
    "Plan",
    "PredictCounts",
    "RequestError",
    "Run",
    "RunError",
    "RunMetrics",
    "SiftDescriptors",
    "SignatureEncoder",
    "Status",
    "Suggestions",
    "cancel",
    "clean",
    "dense_sift",
    "duplicates",
    "encode",
    "evaluate",
    "fisher_vector",
    "index",
    "inspect",
    "learn_dictionary",
    "load",
    "load_job",
    "plan",
    "predict",
    "run",
    "search",
    "sparse_code",
    "status",
    "submit",
    "suggest",
    "sweep",
]
