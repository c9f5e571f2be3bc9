# SPDX-License-Identifier: MPL-2.0
# Sets up a site that has guests. It runs as root in mount and process namespaces of its own, and in cgroups of its
# own, which $CGROUPS lists. So its accounts, /etc, /dev, munged and setuid flux-imp exist for nobody else.
#
# The accounts are `owner`, `alice`, who is also in the group `physics`, and `bob`. There are two GPUs, which are
# harmless devices in disguise. All is under $site, and syslog is $site/syslog.

chmod 755 .
site=$PWD/site
mkdir site && mount -t tmpfs -o mode=755 site site && cd site
mkdir bin dev etc munge home
mkdir -m 1777 tmp

cp -a /etc/. etc && rm -rf etc/flux && mount --bind etc /etc
echo physics:x:64100:alice >>/etc/group
id=64101
for user in owner alice bob; do
    sed -i "/^$user:/d" /etc/passwd /etc/group
    echo "$user:x:$id:$id::$site/home/$user:/bin/sh" >>/etc/passwd
    echo "$user:x:$id:" >>/etc/group
    install -d -o $user -g $user home/$user
    ((id++))
done

cp -a /dev/{null,zero,urandom,tty} dev
mkdir dev/pts && mount -t devpts -o newinstance,ptmxmode=666 pts dev/pts
ln -s pts/ptmx /proc/self/fd dev
mknod -m 666 dev/nvidia0 c 1 7
mknod -m 666 dev/nvidia1 c 1 8
mount --rbind dev /dev
python3 -uc '
import socket
log = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
log.bind("/dev/log")
while True: print(log.recv(65536).decode())' >syslog &

# The owner gets them as systemd's Delegate= would give them.
for cgroup in $CGROUPS; do
    echo $$ >$cgroup/cgroup.procs
    chown owner $cgroup $cgroup/cgroup.procs
    [[ ! -e $cgroup/cgroup.subtree_control ]] || chown owner $cgroup/cgroup.{subtree_control,threads}
done

flux=$(command -v flux)
touch bin/flux && mount --bind $flux bin/flux
install -m 4755 $flux-imp bin/flux-imp
export site CGROUPS PATH=$site/bin:$PATH TMPDIR=$site/tmp

mungekey -c -k munge/key
munged -F --force --socket=$site/munge/socket --key-file=munge/key --pid-file=$site/munge/pid \
    --seed-file=$site/munge/seed 2>munge/log &

mkdir -p /etc/flux/{imp,security}/conf.d
echo "sign.munge.socket-path = '$site/munge/socket'" >/etc/flux/security/conf.d/sign.toml
cat >/etc/flux/imp/conf.d/imp.toml <<END
[exec]
allowed-users = ["owner"]
nested-users = ["alice"]
allowed-shells = ["$site/bin/flux", "$site/bin/probe"]
END
printf '#!/bin/sh\necho "probe: $(id -un) $1 ${SECRET-clean} $(ls /proc/self/fd | xargs)"; exec sleep $(cat %s)\n' \
    $site/probe-time >bin/probe
chmod +x bin/probe
echo 0 >probe-time
cat >instance.toml <<END
access.allow-guest-user = true
exec.imp = "$site/bin/flux-imp"
END

# as USER COMMAND…
as() { (cd $site/home/$1 && exec setpriv --reuid=$1 --regid=$1 --init-groups "${@:2}"); }

# start OPTION…: starts the owner's instance, which is FLUX_URI from then on.
start() {
    as owner flux start --config-path=$site/instance.toml "$@" sh -c 'echo $FLUX_URI >uri; exec sleep infinity' &
    eventually "[[ -s $site/home/owner/uri ]]"
    export FLUX_URI=$(<$site/home/owner/uri)
}

# killed COMMAND…: requires the exit code of SIGKILL, and prints the messages.
killed() { local code=0; "$@" 2>&1 || code=$?; ((code == 137)); }

# Prints the cgroups that jobs have left.
leftovers() { find $CGROUPS -mindepth 1 -type d -name 'flux-*.*'; }

export -f as leftovers
eventually "munge -n -S munge/socket && [[ -S /dev/log ]]"
