"""Drop-ins for the buffers of TF-Agents and efficient-hrl."""

from tf_buffers.compat.uniform import BufferInfo, UniformReplayBuffer

__all__ = ["BufferInfo", "UniformReplayBuffer"]
