"""Usage: KIND COMMAND... Stands in for a launcher of two ranks, by setting the variables that it sets."""

import os
import subprocess
import sys

PORT = {"RANK": "{}", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
KINDS = {
    "port": PORT,
    "torchrun": {**PORT, "TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2"},
    "mpich": {"PMI_RANK": "{}", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"},
}
variables = KINDS[sys.argv[1]]
ranks = [
    subprocess.Popen(
        sys.argv[2:],
        env=os.environ | {name: value.format(rank) for name, value in variables.items()},
    )
    for rank in range(2)
]
sys.exit(max([rank.wait() for rank in ranks]))
