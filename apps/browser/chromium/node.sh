#!/bin/sh
# Playwright runs this as its Node.js, through PLAYWRIGHT_NODEJS_PATH, and passes the driver's script as $1.
# Its API neither returns the driver's process id, nor can keep the worker's secrets out of the driver's environment.
node=${LOADLINE_NODE:-${1%/package/cli.js}/node}
folder=$LOADLINE_DRIVER_FOLDER
echo $$ > "$folder/driver.pid"
cd /  # Node.js exits if it may not look for a package.json above its working folder
# A function's `page.request` is sent by Node.js, which must accept the gate's certificates as the browser does.
# V8 sizes its heap by the machine's memory, and would keep more garbage than the driver has objects.
exec env -i PATH="$PATH" HOME="$folder" TMPDIR="$folder" PW_LANG_NAME=python NODE_EXTRA_CA_CERTS="$folder/gate-ca.pem" \
  "$node" --max-semi-space-size=16 --heap-growing-percent=50 "$@"
