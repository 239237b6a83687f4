#!/usr/bin/env bash
# Runs the overload tests in an emulated machine, where a control group caps the gateway as the systemd unit does.
# Usage: run.sh [flags of the test binary]     FERRY_KERNEL names another Debian kernel package.
# Needs Debian on amd64, with qemu-system-x86, cpio and e2fsprogs. It needs no root and no network device.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../.."
kernel=${FERRY_KERNEL:-linux-image-6.12-cloud-amd64}
unpacked=${FERRY_PEERS:-$PWD/.cache}/$kernel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for tool in qemu-system-x86_64 cpio /sbin/mkfs.ext4; do
  command -v $tool >/dev/null || { echo "run.sh: $tool is missing; install qemu-system-x86, cpio and e2fsprogs" >&2; exit 1; }
done

if [ ! -d "$unpacked" ]; then
  image=$(apt-cache depends "$kernel" | awk '/Depends: linux-image/ { print $2 }')
  (cd "$work" && apt-get download -qq "${image:-$kernel}" busybox-static)
  for package in "$work"/*.deb; do dpkg-deb --extract "$package" "$work/unpacked"; done
  mkdir -p "$(dirname "$unpacked")"
  rm -rf "$work"/unpacked/{,usr/}lib
  mv "$work/unpacked" "$unpacked"
fi

# The gateway's binary lies on the disk, so that its pages count against the cap and can be reclaimed.
mkdir -p "$work"/{disk,root/bin}
CGO_ENABLED=0 go build -ldflags='-s -w' -o "$work/disk/ferry" ./cmd/ferry
/sbin/mkfs.ext4 -q -d "$work/disk" "$work/disk.img" 2G >/dev/null

CGO_ENABLED=0 go test -c -vet=off -tags interop -o "$work/root/overload.test" ./test/interop/overload
find "$unpacked" -type f -name busybox -path '*/bin/*' -exec cp {} "$work/root/bin/" \;
cp "$here/init" "$work/root/"
# The emulated processors are over ten times slower.
printf '%s\n' -test.v -test.parallel=1 -test.timeout=1h -patience=4m "$@" >"$work/root/flags"
(cd "$work/root" && find . | cpio --quiet --create --format newc --owner 0:0) >"$work/initrd"

qemu-system-x86_64 -accel tcg,thread=multi -cpu max -smp 2 -m 3G -nic none -display none -serial stdio -no-reboot \
  -kernel "$unpacked"/boot/vmlinuz-* -initrd "$work/initrd" \
  -append "console=ttyS0 quiet panic=-1 mitigations=off FERRY_LONG=${FERRY_LONG:-}" \
  -drive "file=$work/disk.img,if=none,id=disk,format=raw,cache=unsafe" -device nvme,drive=disk,serial=1 \
  </dev/null | tee "$work/console"
grep -q '^the tests ended with 0' "$work/console"
