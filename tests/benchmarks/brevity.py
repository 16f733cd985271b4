"""With KVTRIE_BRIEF_BENCHMARKS set, a benchmark only shows that it still runs. Its figures then mean nothing."""

import os


def size(full, brief):
    return brief if os.environ.get("KVTRIE_BRIEF_BENCHMARKS") else full
