# A cluster on AWS, with Ray's cluster launcher. Set the images, the AMI and the SSH source range first.
#   ray up infra/cluster.yaml
#   ray dashboard infra/cluster.yaml       # an SSH tunnel to the Jobs API, which listens on loopback only
#   tilewright submit conf/nightly.toml --address http://127.0.0.1:8265 --store s3://YOUR-BUCKET/tilewright
# The head reaches S3 through its instance profile, so no key is written here.
cluster_name: tilewright
auth_mode: token
max_workers: 12
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  security_group:
    GroupName: tilewright
    IpPermissions:
      - {FromPort: 22, ToPort: 22, IpProtocol: TCP, IpRanges: [{CidrIp: 192.0.2.0/24}]}

auth:
  ssh_user: ubuntu

docker:
  image: YOUR-REGISTRY/tilewright:cpu
  container_name: tilewright
  pull_before_run: true
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver runs here, and nothing is timed here
    node_config:
      InstanceType: m7i.xlarge
      ImageId: YOUR-AMI-WITH-DOCKER
  cpu:
    min_workers: 2
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7a.2xlarge
      ImageId: YOUR-AMI-WITH-DOCKER
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    docker:
      worker_image: YOUR-REGISTRY/tilewright:cuda
    node_config:
      InstanceType: g6.2xlarge
      ImageId: YOUR-AMI-WITH-DOCKER-AND-NVIDIA-DRIVER

# The images hold everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
