"""transformers' command line, with our hooks in its server.

This runs as the main module, because each process that the server spawns imports that one again.
"""

from transformers.cli.transformers import app

from read_twice.server.hooks import install
from read_twice.server.stand_in import redirect_loading

install()
redirect_loading()

if __name__ == "__main__":
    app()
