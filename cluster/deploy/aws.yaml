# A Ray cluster for tidetune on EC2, for `ray up`. See docs/guides/deploy.md.
# Replace ACCOUNT_ID, AMI_ID, SUBNET_ID and SECURITY_GROUP_ID, and the region wherever it appears.
cluster_name: tidetune
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: ACCOUNT_ID.dkr.ecr.us-east-1.amazonaws.com/tidetune:0.3.0
  container_name: tidetune
  run_options:
    - --ulimit nofile=65536:65536
    - --env AWS_DEFAULT_REGION=us-east-1
  worker_run_options:
    - --gpus all

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # the head runs the search's driver, and no trials
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image AMI_ID
      # By default, Ray creates a role with full EC2 and S3 access, and opens SSH to all addresses.
      IamInstanceProfile: {Name: tidetune-head}
      NetworkInterfaces: &private-network
        - DeviceIndex: 0
          SubnetId: SUBNET_ID
          Groups: [SECURITY_GROUP_ID]
          AssociatePublicIpAddress: false
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 1
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      IamInstanceProfile: {Name: tidetune-worker}
      NetworkInterfaces: *private-network
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: *disk

# Secrets are sent as files over SSH: Ray copies this config to the head, and logs commands.
file_mounts:
  /home/tidetune/.ray/auth_token: ~/.ray/auth_token
  # With PostgreSQL:
  # /home/tidetune/.pgpass: ~/.pgpass

initialization_commands:
  - >-
    aws ecr get-login-password --region us-east-1
    | docker login --username AWS --password-stdin ACCOUNT_ID.dkr.ecr.us-east-1.amazonaws.com

# The image has all dependencies. Without these empty lists, Ray runs its default `pip install`.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
