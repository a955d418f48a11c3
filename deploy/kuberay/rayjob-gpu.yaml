# One run on GPUs, on a cluster of its own that is deleted afterwards.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distseq-gpu
spec:
  entrypoint: >-
    distseq train tagger --train /shared/data/train.conllu --valid /shared/data/dev.conllu
    --run /shared/runs/tagger-gpu --device cuda --workers 1:4 --cpus-per-worker 4
  backoffLimit: 2 # each retry is a new cluster, which resumes from /shared
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0" # it runs the job's driver, and no training worker
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray-head
              image: &image distseq:0.1.0 # docker/Dockerfile; put your registry before the name
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: distseq-shared}
            - name: shm # Ray's object store and NCCL need more than a container's 64 MB
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        template:
          spec:
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
