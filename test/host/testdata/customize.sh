#!/bin/sh
# mmdebstrap's hook. $1 is the image's root, which has test-host.service by now.
set -eu
root=$1

echo test-host >"$root/etc/hostname"
echo '127.0.0.1 localhost test-host' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
echo kvm-amd >"$root/etc/modules-load.d/nested-kvm.conf"

chroot "$root" systemctl enable test-host.service
# Under emulation each of these costs seconds, and a timer would start processes in mid-test.
chroot "$root" systemctl mask timers.target getty.target e2scrub_reap.service ldconfig.service
