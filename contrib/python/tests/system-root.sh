#!/bin/sh
# Fills the working directory with a small Debian system, made of this host's files. It has the users root and dev.
set -eu
for dir in bin sbin lib lib64; do
	mkdir -p usr/$dir
	ln -s usr/$dir $dir
done
programs=$(which "$@")
perl=$(echo /usr/lib/*/perl-base)
# chfn loads the first, and Inspect's own tools need the others.
modules=$(for name in security/pam_permit.so libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libz.so.1; do echo /usr/lib/*-linux-gnu/$name; done)
libraries=$(ldd $programs $(find $perl -name '*.so') 2>/dev/null | grep -o '/[^ :]*\.so[^ :]*' | sort -u)
cp --parents --dereference --recursive $programs $libraries $perl $modules /usr/share/perl5/Debian/Adduser* /usr/lib/locale/C.utf8 /etc/os-release .
mkdir -p etc/skel etc/pam.d run root home/dev
mkdir -m 1777 tmp
chown 1000:1000 home/dev
printf 'root:x:0:0::/root:/bin/bash\ndev:x:1000:1000::/home/dev:/bin/bash\n' >etc/passwd
printf 'root:x:0:\nusers:x:100:\ndev:x:1000:\n' >etc/group
touch etc/adduser.conf etc/login.defs
for kind in auth account password session; do echo $kind required pam_permit.so; done >etc/pam.d/other
