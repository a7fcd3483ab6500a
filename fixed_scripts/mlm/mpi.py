"""Gives a rank that mpirun started the variables that torchrun would have set.

MPI itself is never initialised. A rank that fails then simply exits, and mpirun ends the others;
after MPI_Init it would wait for them in MPI_Finalize.
"""

import zlib
from collections.abc import Mapping

from fixed_scripts.common.errors import InputError

_OURS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_MPICH = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]


def torchrun_variables(env: Mapping[str, str]) -> dict[str, str]:
    names = next((names for names in (_OPEN_MPI, _MPICH) if set(names) <= set(env)), None)
    if not names or "RANK" in env:  # mpirun may have started one torchrun on each node
        return {}
    found = {ours: env[theirs] for ours, theirs in zip(_OURS, names, strict=True)}
    if found["WORLD_SIZE"] != found["LOCAL_WORLD_SIZE"] and "MASTER_ADDR" not in env:
        raise InputError(
            "the ranks are on several nodes, so they need the name of rank 0's: export "
            "MASTER_ADDR, and pass it on with `mpirun -x MASTER_ADDR`"
        )
    # By the job's name, so that two jobs on one node do not meet at the same port.
    job = env.get("PMIX_NAMESPACE")
    port = 20000 + zlib.crc32(job.encode()) % 10000 if job else 29500
    return found | {
        "MASTER_ADDR": env.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": env.get("MASTER_PORT", str(port)),
    }
