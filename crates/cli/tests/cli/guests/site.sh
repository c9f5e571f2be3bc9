# SPDX-License-Identifier: MPL-2.0
# Sets up a site that has guests. It runs as root in mount and process namespaces of its own, and in cgroups of its
# own, which $CGROUPS lists. So its accounts, /etc, /dev, /run, /tmp, munged and setuid flux-imp exist for nobody else.
#
# The accounts are `owner`, `alice`, who is also in the group `physics`, and `bob`. There are two GPUs, which are
# harmless devices in disguise. Syslog is $site/syslog, and $site/shipped is a copy of our etc/.

mkdir tmp && mount -t tmpfs scratch tmp
mkdir -p tmp/site/{bin,dev,etc,munge,home}
flux=$(command -v flux)
touch tmp/site/bin/flux && mount --bind $flux tmp/site/bin/flux
install -m 4755 $flux-imp tmp/site/bin/flux-imp
cp -r "$SHIPPED" tmp/site/shipped
mount --rbind tmp /tmp
mount -t tmpfs -o mode=755 scratch /run
export site=/tmp/site HOME=/tmp/site TMPDIR=/tmp PATH=/tmp/site/bin:$PATH
cd $site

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

# Prints the cgroups and directories that jobs have left.
leftovers() { find $CGROUPS -mindepth 1 -type d -name 'flux-*.*'; find /tmp -maxdepth 1 -name 'flux-guest-*'; }

export -f as leftovers
eventually "munge -n -S munge/socket && [[ -S /dev/log ]]"
