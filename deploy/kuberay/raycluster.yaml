# A standing cluster of 32 GPUs, enough for the learners of configs/geometry3k-32b.yaml.
# With InfiniBand or RoCE between nodes, remove each "# RDMA: " below. See ../README.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: foveate
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}  # the operator keeps it in a Secret, and gives it to every pod
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # the head runs the driver alone
    template:
      spec:
        terminationGracePeriodSeconds: 660
        containers:
          - name: ray-head
            image: &image registry.example.com/foveate:0.2.0
            env: &env
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}  # for the last checkpoint
              - {name: HF_HOME, value: /shared/huggingface}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: huggingface, key: token, optional: true}
              # RDMA: - {name: NCCL_SOCKET_IFNAME, value: eth0}
            lifecycle:
              preStop:
                exec:
                  command: [python, /opt/foveate/deploy/stop_jobs.py, "http://127.0.0.1:8265"]
            resources:
              limits: {cpu: "4", memory: 32Gi}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
        volumes: &volumes
          - name: shared
            persistentVolumeClaim: {claimName: foveate-shared}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 660
          containers:
            - name: ray-worker
              image: *image
              env: *env
              lifecycle:
                preStop:
                  exec:
                    command:  # the operator sets FQ_RAY_IP to the head's name
                      - sh
                      - -c
                      - python /opt/foveate/deploy/stop_jobs.py "http://${FQ_RAY_IP:?}:8265"
              resources:
                limits:
                  cpu: "64"
                  memory: 768Gi
                  nvidia.com/gpu: "8"
                  # RDMA: rdma/hca: "1"  # the name that your RDMA device plugin gives it
              # RDMA: securityContext: {capabilities: {add: [IPC_LOCK]}}
              volumeMounts: *mounts
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          volumes: *volumes
