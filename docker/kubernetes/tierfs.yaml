# Mounts a bucket at /mnt/tierfs/data on every node, as one cache group. First:
#     tierfs secret group.secret
#     kubectl create secret generic tierfs-group --from-file=secret=group.secret
#     kubectl create secret generic tierfs-store --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
# Then set the image, the bucket and the cache's disk below.
apiVersion: v1
kind: Service
metadata:
  name: tierfs
spec:
  # Headless, so that its name resolves to every pod, ready or not.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: tierfs}
  ports:
    - {name: peers, port: 7420}
    - {name: metrics, port: 7421}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierfs
spec:
  selector:
    matchLabels: {app: tierfs}
  # A restart ends the open files of that node's jobs, so you choose the moment.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: tierfs}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7421"}
    spec:
      priorityClassName: system-node-critical
      # Lets it name the job and the process behind each request.
      hostPID: true
      # It uploads what is pending before it exits.
      terminationGracePeriodSeconds: 1800
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      initContainers:
        - name: mountpoint
          image: tierfs:0.1.0
          # A dead mount makes mkdir fail. tierfs clears that away by itself.
          command: [sh, -c, "mkdir /mnt/tierfs/data || true"]
          volumeMounts:
            - {name: mounts, mountPath: /mnt/tierfs}
      containers:
        - name: tierfs
          image: tierfs:0.1.0
          args:
            - mount
            - s3://training-data
            - /mnt/tierfs/data
            - --allow-other
            - --cache-size=80%
            - --memory=2GiB
            - --peers=tierfs
            - --group-secret-file=/etc/tierfs/secret
            - --metrics=0.0.0.0:7421
          envFrom:
            - secretRef: {name: tierfs-store, optional: true}
          # Bidirectional propagation is for privileged containers only.
          securityContext: {privileged: true}
          resources:
            requests: {cpu: "1", memory: 3Gi}
          ports:
            - {name: peers, containerPort: 7420}
            - {name: metrics, containerPort: 7421}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          volumeMounts:
            - {name: mounts, mountPath: /mnt/tierfs, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /var/cache/tierfs}
            - {name: group, mountPath: /etc/tierfs, readOnly: true}
      volumes:
        - name: mounts
          hostPath: {path: /mnt/tierfs, type: DirectoryOrCreate}
        # On NVMe. It holds pending writes, so it must outlive the pod.
        - name: cache
          hostPath: {path: /var/cache/tierfs, type: DirectoryOrCreate}
        - name: group
          secret: {secretName: tierfs-group, defaultMode: 0400}
