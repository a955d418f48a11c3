# Data, runs and the cache of encoded data. Every pod mounts it at /shared, and it outlives the clusters.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distseq-shared
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: one that offers ReadWriteMany, such as NFS, EFS, Filestore or CephFS
  resources:
    requests:
      storage: 100Gi
