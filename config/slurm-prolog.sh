#!/bin/sh
# Name this file as Prolog= and as Epilog= in slurm.conf. It warms the tree that a job asks for with
#     sbatch --comment=warm=/mnt/data/train
# and afterwards waits until the job's writes are in the store. It needs Slurm 22.05 or later.
set -u
tierfs=${TIERFS:-/usr/bin/tierfs}
mount=${TIERFS_MOUNTPOINT:-/mnt/data}

if [ "$SLURM_SCRIPT_CONTEXT" = epilog_slurmd ]; then
    # A failure makes Slurm drain the node, which is right: it holds the only copy of something.
    exec "$tierfs" sync "$mount"
fi

case ${SLURM_JOB_COMMENT:-} in
*/..*) ;;
"warm=$mount"/*)
    # The warm-up goes on beside the job. A mistyped path must not drain the node.
    "$tierfs" warm --background -- "${SLURM_JOB_COMMENT#warm=}" || true
    ;;
esac
