"""What the rewrites of every model share, on top of onnx-graphsurgeon."""

import onnx_graphsurgeon as gs

# It warns that NumPy has no BF16 whenever it meets one, and keeps the type all the same.
gs.logger.G_LOGGER.severity = gs.logger.G_LOGGER.ERROR
