# A job that starts only once its dataset is in the group's cache.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: OnFailure
      initContainers:
        - name: warm
          image: tierfs:0.1.0
          args: [warm, --group, /mnt/tierfs/data/train]
          env: &job-name
            # For the ledger.
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['job-name']"}
          volumeMounts:
            - &data {name: mounts, mountPath: /mnt/tierfs, mountPropagation: HostToContainer}
            # For the control socket. Only this container gets it, since it opens all of the cache.
            - {name: cache, mountPath: /var/cache/tierfs}
      containers:
        - name: train
          image: your-training-image
          command: [python, train.py, --data, /mnt/tierfs/data/train]
          env: *job-name
          volumeMounts: [*data]
      volumes:
        - name: mounts
          hostPath: {path: /mnt/tierfs, type: Directory}
        - name: cache
          hostPath: {path: /var/cache/tierfs, type: Directory}
