"""TensorFlow's cluster port listens on every interface, so workers run where there is only one."""

import functools
import subprocess

_UP = 'ip link set lo up && exec "$@"'


@functools.lru_cache(maxsize=None)
def loopback_only():
    """Returns what to put before a command. It is nothing where no namespace can be made."""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", _UP, "sh"]
        try:
            if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
                return prefix
        except OSError:
            break
    return []
