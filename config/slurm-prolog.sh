#!/bin/sh
# Name this file as Prolog= and as Epilog= in slurm.conf. It warms the tree that a job asks for with
#     sbatch --comment=warm=/mnt/data/train
# and afterwards waits until the job's writes are in the store. It needs Slurm 22.05 or later, and a mount that root has
# made with --allow-other. Slurm passes on none of its own environment, so edit the two paths here.
set -u
tierfs=${TIERFS:-/usr/bin/tierfs}
mount=${TIERFS_MOUNTPOINT:-/mnt/data}

# A job chooses its comment and its variables, so tierfs must judge what they name as the job's user, not as root.
as_user() {
    /usr/bin/setpriv --reuid "$SLURM_JOB_UID" --regid "$SLURM_JOB_GID" --init-groups "$tierfs" "$@"
}

if [ "$SLURM_SCRIPT_CONTEXT" = epilog_slurmd ]; then
    # Other jobs may have files open. If this job's own cannot be sent, Slurm drains the node, which has the only copy.
    as_user sync "$mount" --job "slurm:$SLURM_JOB_ID"
    exit
fi

case ${SLURM_JOB_COMMENT:-} in
"warm=$mount"/*)
    # The warm-up goes on beside the job. A mistyped path must not drain the node.
    as_user warm --background -- "${SLURM_JOB_COMMENT#warm=}" || true
    ;;
esac
