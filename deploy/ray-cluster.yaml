# For `ray up`, on machines that you reach by SSH. Each needs Docker with NVIDIA's runtime.
# With InfiniBand or RoCE between them, remove each "# RDMA: " below. See README.md.
cluster_name: foveate
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to every node, and makes one if need be

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12, 192.0.2.13]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

docker:
  image: registry.example.com/foveate:0.2.0
  container_name: foveate
  run_options:
    - --gpus=all
    - --ulimit=nofile=65536:65536
    - --ulimit=memlock=-1
    - --volume=/shared:/shared  # a file system that every machine has mounted
    - --env=HF_HOME=/shared/huggingface
    - --env=RAY_JOB_STOP_WAIT_TIME_S=600  # for the last checkpoint
    # RDMA: - --device=/dev/infiniband
    # RDMA: - --cap-add=IPC_LOCK
    # RDMA: - --env=NCCL_SOCKET_IFNAME=eth0  # the interface that has the addresses above

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address="${RAY_HEAD_IP:?}:6379"
