#!/bin/bash
# A real one-node Slurm for the tests.
#   .ci/slurm.sh install       installs Debian's packages
#   .ci/slurm.sh run CMD...    runs CMD beside a fresh cluster
# The cluster lives in namespaces of its own: it has only loopback, and it ends with CMD. Both need root.
set -euo pipefail
[ "$(id -u)" = 0 ] || exec sudo --preserve-env env "PATH=$PATH" "$0" "$@"
export PATH=$PATH:/usr/sbin

start_cluster() {
    local state=/run/cluster
    ip link set lo up
    # Slurm resolves addresses with AI_ADDRCONFIG, which needs one besides 127.0.0.1.
    ip address add 127.0.0.2/8 dev lo
    hostname localhost
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir -m 755 "$state" /run/munge
    export SLURM_CONF=$state/slurm.conf
    cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
# A requeued job waits for its old credential to expire, and for the scheduler's next round.
AuthInfo=cred_expire=5
KillWait=1
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 State=IDLE
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
    mungekey --create --keyfile "$state/munge.key"
    munged --force --key-file "$state/munge.key" --log-file "$state/munge.log" --seed-file "$state/munge.seed"
    slurmctld
    slurmd -N localhost
    for _ in $(seq 100); do
        [ "$(sinfo --noheader --format %t)" = idle ] && return
        sleep 0.2
    done
    cat "$state"/*.log >&2
    exit 1
}

case "${1:-}" in
install)
    command -v slurmctld slurmd sbatch munged ip | wc -l | grep -qx 5 && exit
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        slurmctld slurmd slurm-client munge iproute2
    ;;
run)
    exec unshare --net --uts --mount --pid --fork --mount-proc --kill-child "$0" inside "${@:2}"
    ;;
inside)
    [ $$ = 1 ] || { echo "use: $0 run CMD..." >&2; exit 2; }
    start_cluster
    "${@:2}"
    ;;
*)
    echo "usage: $0 install | run CMD..." >&2
    exit 2
    ;;
esac
