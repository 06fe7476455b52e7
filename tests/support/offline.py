"""Run a Python script, and exit with status 1 on network access: offline.py SCRIPT [ARGUMENT...]"""

import os
import runpy
import sys


def exit_on_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("Network access:", event, arguments, file=sys.stderr, flush=True)
        os._exit(1)


sys.addaudithook(exit_on_network_access)
del sys.argv[0], sys.path[0]
runpy.run_path(sys.argv[0], run_name="__main__")
