"""The actors that both sides run.

Procs import these modules, so they import little. Workloads import them only when they run,
because that loads the library under test, and perhaps torch.
"""

from ..sides import current_side

Actor = current_side().Actor
endpoint = current_side().endpoint
