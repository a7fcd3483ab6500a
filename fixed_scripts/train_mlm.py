"""Trains a masked language model on FASTA, text or CSV with Trainer. The same command resumes."""

import functools
import os
import re
import sys
from collections.abc import Sequence

from fixed_scripts.common import exits
from fixed_scripts.common.errors import InputError
from fixed_scripts.mlm import flag_file, mpi


def main(argv: Sequence[str] | None = None) -> int:
    try:
        argv = flag_file.expanded(sys.argv[1:] if argv is None else argv)
        if re.search(r"--use[-_]cpu\b(?![ =][fn0])", " ".join(argv), re.IGNORECASE):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before an import or the ranks look for a GPU
        os.environ.update(mpi.torchrun_variables(os.environ))
        from fixed_scripts.mlm import arguments, job
    except (InputError, ModuleNotFoundError) as error:
        remedy = "; run `pip install transformers accelerate`" * isinstance(error, ImportError)
        print(f"{error}{remedy}", file=sys.stderr)
        return 2
    options = arguments.parse(argv, __doc__)
    return exits.run(functools.partial(job.train, options))


if __name__ == "__main__":
    sys.exit(main())
