#!/bin/sh
# Prints the checkout's version in a form that Debian orders rightly: 1.2.0~rc1, 1.2.0, 1.2.0+3.g1a2b3c4.
if ! commits=$(git rev-list --count HEAD 2>/dev/null); then
  echo 0.0.0
  exit
fi
described=$(git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null) ||
  described=v0.0.0-$commits-g$(git describe --always --dirty --exclude '*')
echo "$described" | sed -E 's/^v//; s/-([0-9]+)-g/+\1.g/; s/-dirty$/+dirty/; s/-/~/g'
