#!/bin/sh
# Runs its arguments behind NGC's entry point, which sets up CUDA forward compatibility, if the image has that.
# The banner goes to stderr, so that stdout holds only what the command prints.
ngc=/opt/nvidia/nvidia_entrypoint.sh
[ -x "$ngc" ] || exec "$@"
exec "$ngc" /bin/sh -c 'exec "$@" >&3 3>&-' sh "$@" 3>&1 >&2
