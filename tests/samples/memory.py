import resource

import psutil

ROW_BYTES = 2**29


def limit_memory():
    """Leaves room for 2 rows and the framework's threads, but not for 4."""
    limit = psutil.Process().memory_info().data + 7 * ROW_BYTES // 2
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
