"""GPU engines are built and tried each in a process of its own.

After an illegal address, every CUDA call in that process fails, whichever engine makes it.
"""

from vitforge.worker import Holder, InProcess, Worker


def holder_for(device: str) -> Holder:
    return Worker() if device == "cuda" else InProcess()
