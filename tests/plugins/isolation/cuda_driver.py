"""The few calls of the CUDA driver that `replay` needs."""

import contextlib
import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

_NON_BLOCKING, _RELAXED_CAPTURE, _KERNEL_NODE = 1, 2, 0
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class _KernelNode(ctypes.Structure):
    """A `CUDA_KERNEL_NODE_PARAMS_v2`."""

    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("arguments", c_void_p * 2),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class Driver:
    """The first GPU."""

    def __init__(self):
        self._dll = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        self.stream = c_void_p()

    def _call(self, name, *arguments):
        if status := getattr(self._dll, name)(*arguments):
            raise RuntimeError(f"{name} gave CUDA error {status}")

    def _get(self, kind, name, *arguments):
        result = kind()
        self._call(name, byref(result), *arguments)
        return result

    def capability(self):
        major, minor = (
            self._get(c_int, "cuDeviceGetAttribute", attribute, 0).value
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return 10 * major + minor

    def open(self):
        self._call("cuCtxSetCurrent", self._get(c_void_p, "cuDevicePrimaryCtxRetain", 0))
        self.stream = self._get(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    def wait(self):
        self._call("cuCtxSynchronize")

    @contextlib.contextmanager
    def allocate(self, contents):
        """Exactly as many bytes, so that the sanitizer sees the smallest overrun."""
        size = c_size_t(len(contents))
        address = self._get(c_void_p, "cuMemAlloc_v2", size)
        try:
            self._call("cuMemcpyHtoD_v2", address, contents, size)
            self.wait()
            yield address.value
        finally:
            self._dll.cuMemFree_v2(address)

    def kernels_of(self, enqueue):
        """The symbols of the kernels that `enqueue` launches. It is captured, and does not run."""
        graph, count = c_void_p(), c_size_t()
        self._call("cuStreamBeginCapture_v2", self.stream, _RELAXED_CAPTURE)
        try:
            enqueue()
        finally:
            self._call("cuStreamEndCapture", self.stream, byref(graph))
        self._call("cuGraphGetNodes", graph, None, byref(count))
        nodes = (c_void_p * count.value)()
        self._call("cuGraphGetNodes", graph, nodes, byref(count))
        symbols = [self._symbol(c_void_p(node)) for node in nodes]
        self._call("cuGraphDestroy", graph)
        return list(filter(None, symbols))

    def _symbol(self, node):
        kind, found = c_int(), _KernelNode()
        self._call("cuGraphNodeGetType", node, byref(kind))
        if kind.value != _KERNEL_NODE:
            return None
        self._call("cuGraphKernelNodeGetParams_v2", node, byref(found))
        if found.kernel:
            return self._get(c_char_p, "cuKernelGetName", c_void_p(found.kernel)).value.decode()
        return self._get(c_char_p, "cuFuncGetName", c_void_p(found.function)).value.decode()

    def run_cubin(self, path, symbol, threads, address):
        """One block of a kernel whose only argument is an address."""
        module = self._get(c_void_p, "cuModuleLoadData", path.read_bytes())
        function = self._get(c_void_p, "cuModuleGetFunction", module, symbol.encode())
        argument = c_void_p(address)
        arguments = (c_void_p * 1)(ctypes.addressof(argument))
        sizes = (1, 1, 1, threads, 1, 1, 0)
        self._call("cuLaunchKernel", function, *sizes, self.stream, arguments, None)
        self.wait()
