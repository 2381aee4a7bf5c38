"""Stand-ins for CUDA and each version of TensorRT. They check logic, never speed.

Work waits in a queue until the stream is synchronised, and the "engine" is ONNX Runtime.
"""

import ctypes
import enum
import sys
from types import SimpleNamespace as Namespace

import numpy as np
import onnx
import onnxruntime

from nas3d.backends import hardware


class Cuda:
    cudaMemcpyKind = enum.Enum("Kind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")
    cudaStreamCaptureMode = enum.Enum("Mode", "cudaStreamCaptureModeThreadLocal")

    def __init__(self):
        self.host, self.device, self.queue = {}, {}, []
        self.graph_launches, self.can_capture, self.status = 0, True, 0

    @staticmethod
    def _allocate(memory, size):
        block = np.full(size, 255, np.uint8)  # as floats, not a number
        memory[block.ctypes.data] = block
        return 0, block.ctypes.data

    def __getattr__(self, name):
        calls = {
            "cudaMalloc": lambda size: self._allocate(self.device, size),
            "cudaMallocHost": lambda size: self._allocate(self.host, size),
            "cudaFree": lambda address: (0, self.device.pop(address)),
            "cudaFreeHost": lambda address: (0, self.host.pop(address)),
            "cudaGetDeviceCount": lambda: (self.status, 1),
            "cudaStreamCreate": lambda: (0, 7),
            "cudaGraphInstantiate": lambda graph, flags: (0, graph),
        }
        if name.endswith(("Destroy", "BeginCapture", "GetLastError")):
            return lambda *_: (0,)
        if name not in calls:
            raise AttributeError(name)
        return calls[name]

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        upward = kind == self.cudaMemcpyKind.cudaMemcpyHostToDevice
        assert (source if upward else target) in self.host, "the buffer is not pinned"
        assert (target if upward else source) in self.device
        self.queue.append(lambda: ctypes.memmove(target, source, size))
        return (0,)

    def cudaStreamEndCapture(self, stream):
        graph, self.queue = self.queue, []
        return (0, graph) if self.can_capture else (901, None)

    def cudaGraphLaunch(self, graph, stream):
        self.queue += graph
        self.graph_launches += 1
        return (0,)

    def cudaStreamSynchronize(self, stream):
        while self.queue:
            self.queue.pop(0)()
        return (0,)


class TensorRt:
    __name__ = "tensorrt"
    TensorIOMode = enum.Enum("Mode", "INPUT OUTPUT")
    DataType = Namespace(UINT8="tensor(uint8)")
    float32 = "float32"

    class Logger:
        ERROR = 1

        def __init__(self, severity):
            pass

    def __init__(self, version, cuda):
        self.__version__, self.cuda = version, cuda
        self.major, self.fault, self.builds = int(version.split(".")[0]), 0.0, []
        creation = {"EXPLICIT_BATCH": 0} if self.major < 11 else {}
        creation |= {"STRONGLY_TYPED": 1} if self.major > 8 else {}
        self.NetworkDefinitionCreationFlag = Namespace(**creation)
        flags = ("FP16", "INT8", "PREFER_PRECISION_CONSTRAINTS") if self.major < 11 else ()
        self.BuilderFlag = Namespace(**{flag: flag for flag in flags})

    def OnnxParser(self, network, logger):
        def parse(model):
            network.model = model
            network.layers = [
                Namespace(
                    name=node.name,
                    precision=None,
                    get_output=lambda _: Namespace(dtype=self.float32),
                    set_output_type=lambda *_: None,
                )
                for node in onnx.load_from_string(model).graph.node
            ]
            network.num_layers, network.get_layer = len(network.layers), network.layers.__getitem__
            return True

        return Namespace(parse=parse)

    def Builder(self, logger):
        made = Namespace(flags=set(), known=None)

        def create_timing_cache(content):
            made.known = content
            return Namespace(serialize=lambda: b"timings")

        def build(network, config):
            assert not (network.creation & 2 and made.flags), "strong typing excludes these flags"
            made.network = network
            self.builds.append(made)
            return network.model

        config = Namespace(
            set_flag=made.flags.add,
            create_timing_cache=create_timing_cache,
            set_timing_cache=lambda *_: True,
        )
        return Namespace(
            create_network=lambda creation: Namespace(creation=creation),
            create_builder_config=lambda: config,
            build_serialized_network=build,
        )

    def Runtime(self, logger):
        return Namespace(deserialize_cuda_engine=self._engine)

    def _engine(self, plan):
        session, addresses = onnxruntime.InferenceSession(plan), {}
        inputs, outputs = session.get_inputs(), session.get_outputs()
        shapes = {tensor.name: tensor.shape for tensor in reversed(inputs + outputs)}
        kinds = {tensor.name: tensor.type for tensor in inputs + outputs}

        def memory(name):
            kind = np.uint8 if kinds[name] == self.DataType.UINT8 else np.float32
            return self.cuda.device[addresses[name]].view(kind).reshape(shapes[name])

        def compute():
            results = session.run(None, {x.name: memory(x.name) for x in inputs})
            for output, result in zip(outputs, results, strict=True):
                memory(output.name)[:] = result + self.fault

        context = Namespace(
            set_tensor_address=addresses.__setitem__,
            execute_async_v3=lambda stream: self.cuda.queue.append(compute) is None,
        )
        modes = self.TensorIOMode
        return Namespace(
            num_io_tensors=len(shapes),
            get_tensor_name=list(shapes).__getitem__,
            get_tensor_shape=shapes.get,
            get_tensor_dtype=kinds.get,
            get_tensor_mode=lambda n: (
                modes.INPUT if n in {x.name for x in inputs} else modes.OUTPUT
            ),
            create_execution_context=lambda: context,
        )


def install(monkeypatch, version="10.3.0", device="Fake GPU"):
    trt = TensorRt(version, Cuda())
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", trt.cuda)
    monkeypatch.setattr(hardware, "gpu", lambda: device)
    return trt
