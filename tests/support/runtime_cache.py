"""The stand-in's tensorrt-rtx runtime config. Its cache holds one byte for each compiled batch."""


class RuntimeCache:
    def __init__(self):
        self.batches = set()

    def deserialize(self, blob):
        if fits := blob.startswith(b"kernels"):
            self.batches |= set(blob.removeprefix(b"kernels"))
        return fits

    def serialize(self):
        return b"kernels" + bytes(sorted(self.batches))


class RuntimeConfig:
    cache = cuda_graph_strategy = dynamic_shapes_kernel_specialization_strategy = None
    create_runtime_cache = RuntimeCache

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True
