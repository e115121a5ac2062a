"""One module for each solver. Each defines

- `list_settings(workload, model)`: the names of the settings to measure, likely fastest first;
- `prepare_call(workload, model, setting)`: builds the solver's model and returns the call to time;
- `SINGLE_USE = True`, if a second call would start from the result of the first.
"""

import subprocess
import sys

import numpy as np

# For each kind of workload, its peers, with the one expected to be fastest first.
PEERS = {
    "solve": ("quantecon", "mdpsolver", "mdptoolbox", "jaxdp"),
    "discounts": ("quantecon",),
    "slips": ("quantecon",),
    "gradient": ("jaxopt", "unrolled", "optimistix"),
    "stock": ("mdpax",),
    "finite": ("quantecon",),
    "average": ("mdpsolver", "mdptoolbox"),
    "protocol": ("storm",),
    "fresh": ("quantecon",),
}


def prepare_subprocess(model, code):
    """Return a call that starts Python and runs `code`, which computes `V` from `P` and `R`."""
    shape = model.transitions.shape
    program = (
        "import sys, numpy as np\n"
        "P, R = np.split(np.frombuffer(sys.stdin.buffer.read()).copy(), "
        f"[{model.transitions.size}])\n"
        f"P, R = P.reshape({shape}), R.reshape({shape[:2]})\n"
        f"{code}\nsys.stdout.buffer.write(np.asarray(V).tobytes())"
    )
    input_bytes = model.transitions.tobytes() + model.rewards.tobytes()
    command = [sys.executable, "-c", program]
    return lambda: np.frombuffer(subprocess.check_output(command, input=input_bytes))
