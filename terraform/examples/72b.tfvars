# Qwen2.5-VL-72B behind a public load balancer, on four H100s a replica and so two replicas a node. Reserved
# capacity is used first.
region       = "us-west-2"
image        = "111122223333.dkr.ecr.us-west-2.amazonaws.com/vl-serve:0.2.0"
admin_cidrs  = ["203.0.113.7/32"]
serve_config = "../configs/prod-72b.yaml"

gpu_node_groups = [
  { instance_type = "p5.48xlarge", capacity_reservation = { id = "cr-00000000000000000", zone = "us-west-2a" } },
  { instance_type = "p5.48xlarge" },
]
head_fault_tolerance = true
monitor_labels       = { release = "prometheus" }

public        = true
allowed_cidrs = ["198.51.100.0/24"]
tls = {
  certificate_arn = "arn:aws:acm:us-west-2:111122223333:certificate/00000000-0000-0000-0000-000000000000"
  hostname        = "vl.example.com"
  zone_id         = "Z0000000000000"
}
