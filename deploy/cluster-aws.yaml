# Ray's cluster launcher on AWS. Replace the three CHANGE_ME values, then:
#
#   ray up deploy/cluster-aws.yaml
#   ray dashboard deploy/cluster-aws.yaml   # an SSH tunnel to 127.0.0.1:8265
#
# The security group that Ray makes admits only SSH from outside, and `ray up` hands the nodes this machine's token.
cluster_name: distseq
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: CHANGE_ME/distseq:0.1.0 # docker/Dockerfile, in a registry that the nodes can read
  container_name: distseq
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /mnt/shared:/shared
    - --env NVIDIA_VISIBLE_DEVICES=all # Ray picks NVIDIA's runtime on a GPU node, which shows no GPU without this

# CHANGE_ME is an NFS or EFS server that the nodes can reach, with an export that user 1000 can write.
initialization_commands:
  - sudo apt-get update && sudo apt-get install -y nfs-common
  - mountpoint -q /mnt/shared || (sudo mkdir -p /mnt/shared && sudo mount -t nfs4 CHANGE_ME:/ /mnt/shared)

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs the job's driver, and no training worker
    node_config: &machine
      InstanceType: m7i.xlarge
      ImageId: CHANGE_ME # Ubuntu with Docker and the NVIDIA container toolkit, such as a Deep Learning Base AMI
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  cpu:
    min_workers: 1
    max_workers: 4
    resources: {}
    node_config: {<<: *machine, InstanceType: c7i.4xlarge}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config: {<<: *machine, InstanceType: g6.2xlarge}

setup_commands: []
head_setup_commands:
  - pip install boto3 # for the autoscaler
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
