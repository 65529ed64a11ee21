# Qwen2.5-VL-7B behind an internal load balancer, on one on-demand L40S a replica. The larger type is for when AWS has
# none of the smaller.
region       = "us-west-2"
image        = "111122223333.dkr.ecr.us-west-2.amazonaws.com/vl-serve:0.2.0"
admin_cidrs  = ["203.0.113.7/32"]
serve_config = "../configs/prod.yaml"

gpu_node_groups = [
  { instance_type = "g6e.2xlarge" },
  { instance_type = "g6e.4xlarge" },
]

# To do without a certificate, and send API keys through the VPC in clear text, set allow_plain_http = true instead.
tls = {
  certificate_arn = "arn:aws:acm:us-west-2:111122223333:certificate/00000000-0000-0000-0000-000000000000"
  hostname        = "vl.example.com"
}
