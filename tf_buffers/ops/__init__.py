"""Pure tensor functions. They keep no state, and compile under XLA."""

from tf_buffers.ops.nstep import gather_nstep, nstep_returns

__all__ = ["gather_nstep", "nstep_returns"]
