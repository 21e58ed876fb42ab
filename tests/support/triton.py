"""Shorthands around `tritonclient`."""

import queue
import threading
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

from serve.triton.models import MODELS

_DTYPES = {"INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32, "FP16": np.float16}
_DTYPES |= {"BOOL": bool, "BYTES": object}


def inputs(module, model, values, **encoding):
    """Arrays go as they are. Anything else gets its declared type and a batch axis."""
    result = []
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            value = np.atleast_1d(np.array(value, _DTYPES[MODELS[model].inputs[name].datatype]))[
                None
            ]
        result.append(module.InferInput(name, list(value.shape), np_to_triton_dtype(value.dtype)))
        result[-1].set_data_from_numpy(value, **encoding)
    return result


def tensors(result, model):
    found = {name: result.as_numpy(name) for name in MODELS[model].outputs}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


class Stream:
    def __init__(self, client):
        self.client, self.responses = client, queue.SimpleQueue()

    def send(self, model="tensorrt_llm", request_id="", empty_final=False, **values):
        self.client.async_stream_infer(
            model,
            inputs(grpcclient, model, values),
            request_id=request_id,
            enable_empty_final_response=empty_final,
            parameters={"Streaming": True},  # as TensorRT-LLM's example client does
        )

    def next(self):
        result, error = self.responses.get(timeout=300)
        if error:
            raise error
        return result

    def until_final(self):
        results = [self.next()]
        while not is_final(results[-1]):
            results.append(self.next())
        return results


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


@contextmanager
def streaming(server, reads=True, **headers):
    def take(result, error):
        stream.responses.put((result, error))
        may_read.wait()

    may_read = threading.Event()
    if reads:
        may_read.set()
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        stream = Stream(client)
        client.start_stream(take, headers=server.headers | headers)
        try:
            yield stream
        finally:
            may_read.set()
            client.stop_stream(cancel_requests=True)
