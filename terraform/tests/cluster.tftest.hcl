# What the cluster module refuses at plan time. Each run departs from a valid set of variables in one way.

mock_provider "helm" {}

mock_provider "aws" {
  mock_data "aws_availability_zones" {
    defaults = { names = ["us-west-2a", "us-west-2b", "us-west-2c", "us-west-2d"] }
  }
  mock_data "aws_ec2_instance_type_offerings" {
    defaults = { locations = ["us-west-2a", "us-west-2c", "us-west-2d"] }
  }
  mock_data "aws_eks_addon_version" {
    defaults = { version = "v1.0.0-eksbuild.1" }
  }
  mock_data "aws_partition" {
    defaults = { partition = "aws" }
  }
  mock_data "aws_region" {
    defaults = { region = "us-west-2" }
  }
  mock_resource "aws_eks_cluster" {
    defaults = {
      arn                   = "arn:aws:eks:us-west-2:111122223333:cluster/vl-serve"
      certificate_authority = [{ data = "Y2E=" }]
    }
  }
  mock_resource "aws_elasticache_replication_group" {
    defaults = { primary_endpoint_address = "redis.test" }
  }
  mock_resource "aws_iam_role" {
    defaults = { arn = "arn:aws:iam::111122223333:role/mock" }
  }
  mock_resource "aws_kms_key" {
    defaults = { arn = "arn:aws:kms:us-west-2:111122223333:key/mock" }
  }
  mock_resource "aws_launch_template" {
    defaults = { id = "lt-0", latest_version = 1 }
  }
  mock_resource "aws_lb" {
    defaults = { arn = "arn:aws:elasticloadbalancing:us-west-2:111122223333:loadbalancer/app/mock/0", dns_name = "lb.test" }
  }
  mock_resource "aws_lb_listener" {
    defaults = { arn = "arn:aws:elasticloadbalancing:us-west-2:111122223333:listener/app/mock/0/0" }
  }
  mock_resource "aws_lb_target_group" {
    defaults = { arn = "arn:aws:elasticloadbalancing:us-west-2:111122223333:targetgroup/mock/0" }
  }
}

variables {
  name            = "vl-serve"
  admin_cidrs     = ["203.0.113.7/32"]
  gpu_node_groups = [{ instance_type = "g6e.2xlarge" }]
  model           = { id = "Qwen/Qwen2.5-VL-7B-Instruct", gpu_memory_utilization = 0.9 }
  port            = 8000
  drain_s         = 60

  allow_plain_http = true

  pods = {
    head    = { cpus = 2.5, memory_gib = 8.5, gpus = 0, max = 1 }
    ingress = { cpus = 2, memory_gib = 8, gpus = 0, max = 4 }
    engine  = { cpus = 3, memory_gib = 24, gpus = 1, max = 4 }
  }
}

run "is_internal_by_default" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  assert {
    condition     = aws_lb.this.internal && keys(aws_vpc_security_group_ingress_rule.clients) == ["10.0.0.0/16"]
    error_message = "The load balancer is open beyond the VPC."
  }
  assert {
    condition     = aws_lb_listener.this.protocol == "HTTP" && aws_vpc_security_group_ingress_rule.clients["10.0.0.0/16"].to_port == 80
    error_message = "With allow_plain_http and no tls, it must speak HTTP on port 80."
  }
  assert {
    condition     = keys(aws_eks_node_group.gpu) == ["g6e-2xlarge-on-demand-us-west-2a", "g6e-2xlarge-on-demand-us-west-2c"]
    error_message = "There must be a GPU group in each chosen zone that offers the type, and in no other."
  }
}

run "sizes_the_disk_for_a_fine_tune" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    model       = { id = "/cache/tuned", gpu_memory_utilization = 0.9 }
    weights_gib = 25
  }
  assert {
    condition     = aws_launch_template.this["gpu"].block_device_mappings[0].ebs[0].volume_size > local.cpu_disk_gib + 2 * 25
    error_message = "The disk has no room for two versions of the weights."
  }
}

run "takes_a_24_gb_card_for_the_7b" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups = [{ instance_type = "g6.2xlarge" }]
  }
  assert {
    condition     = local.max_gpu_nodes["g6.2xlarge"] == 2 * var.pods.engine.max
    error_message = "There must be a node for each replica of two Ray clusters."
  }
}

run "refuses_a_model_of_unknown_size" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    model = { id = "/cache/tuned", gpu_memory_utilization = 0.9 }
  }
  expect_failures = [var.weights_gib]
}

run "refuses_the_72b_on_a_one_gpu_type" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    model = { id = "Qwen/Qwen2.5-VL-72B-Instruct", gpu_memory_utilization = 0.9 }
    pods = {
      head    = { cpus = 2.5, memory_gib = 8.5, gpus = 0, max = 1 }
      ingress = { cpus = 2, memory_gib = 8, gpus = 0, max = 4 }
      engine  = { cpus = 9, memory_gib = 72, gpus = 4, max = 2 }
    }
    gpu_node_groups = [{ instance_type = "p5.4xlarge" }]
  }
  expect_failures = [var.gpu_node_groups]
}

run "refuses_the_72b_on_four_small_gpus" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    model = { id = "Qwen/Qwen2.5-VL-72B-Instruct", gpu_memory_utilization = 0.9 }
    pods = {
      head    = { cpus = 2.5, memory_gib = 8.5, gpus = 0, max = 1 }
      ingress = { cpus = 2, memory_gib = 8, gpus = 0, max = 4 }
      engine  = { cpus = 9, memory_gib = 72, gpus = 4, max = 2 }
    }
    gpu_node_groups = [{ instance_type = "g6.12xlarge" }]
  }
  expect_failures = [var.gpu_node_groups]
}

run "refuses_the_72b_unsplit" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    model           = { id = "Qwen/Qwen2.5-VL-72B-Instruct", gpu_memory_utilization = 0.9 }
    gpu_node_groups = [{ instance_type = "p5.48xlarge" }]
  }
  expect_failures = [var.gpu_node_groups]
}

run "refuses_a_node_with_too_few_cpus" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups = [{ instance_type = "g6e.xlarge" }]
    pods = {
      head    = { cpus = 2.5, memory_gib = 8.5, gpus = 0, max = 1 }
      ingress = { cpus = 2, memory_gib = 8, gpus = 0, max = 4 }
      engine  = { cpus = 5, memory_gib = 24, gpus = 1, max = 4 }
    }
  }
  expect_failures = [var.gpu_node_groups]
}

run "refuses_an_unknown_gpu_type" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups = [{ instance_type = "g4dn.2xlarge" }]
  }
  expect_failures = [var.gpu_node_groups]
}

run "refuses_no_gpu_group" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups = []
  }
  expect_failures = [var.gpu_node_groups]
}

run "refuses_an_unknown_cpu_type" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    cpu_instance_type = "t3.micro"
  }
  expect_failures = [var.cpu_instance_type]
}

run "refuses_zones_without_the_type" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    zones = ["us-west-2b", "us-west-2e"]
  }
  expect_failures = [data.aws_ec2_instance_type_offerings.this]
}

run "refuses_plain_http_unless_it_is_chosen" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    allow_plain_http = null
  }
  expect_failures = [aws_lb_listener.this]
}

run "refuses_public_without_tls" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    public        = true
    allowed_cidrs = ["198.51.100.0/24"]
  }
  expect_failures = [var.public]
}

run "refuses_public_without_allowed_cidrs" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    public = true
    tls    = { certificate_arn = "arn:aws:acm:us-west-2:111122223333:certificate/mock", hostname = "vl.example.com" }
  }
  expect_failures = [var.public]
}

run "refuses_the_whole_internet" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    allowed_cidrs = ["0.0.0.0/0"]
    admin_cidrs   = ["0.0.0.0/0"]
  }
  expect_failures = [var.allowed_cidrs, var.admin_cidrs]
}

run "refuses_malformed_values" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    name               = "VL_Serve"
    admin_cidrs        = ["203.0.113.7"]
    idle_timeout_s     = 5
    kubernetes_version = "1.35.0"
    tls                = { certificate_arn = "arn:aws:acm:us-west-2:111122223333:certificate/mock", hostname = "https://vl.example.com" }
    vpc_cidr           = "10.0.0.0/24"
    zones              = ["us-west-2a"]
  }
  expect_failures = [var.name, var.admin_cidrs, var.idle_timeout_s, var.kubernetes_version, var.tls, var.vpc_cidr, var.zones]
}

run "refuses_a_24_gb_card_with_more_headroom" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups  = [{ instance_type = "g6.2xlarge" }]
    gpu_headroom_gib = 11
  }
  expect_failures = [var.gpu_node_groups]
}

run "takes_a_capacity_block" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups = [{ instance_type = "p5.4xlarge", capacity_reservation = { id = "cr-0123456789abcdef0", zone = "us-west-2c", capacity_block = true } }]
  }
  assert {
    condition     = { for name, group in aws_eks_node_group.gpu : name => group.capacity_type } == { p5-4xlarge-cr-0123456789abcdef0-us-west-2c = "CAPACITY_BLOCK" }
    error_message = "There must be one group, in the block's zone."
  }
  assert {
    condition     = aws_launch_template.this["cr-0123456789abcdef0"].instance_type == "p5.4xlarge" && aws_launch_template.this["cr-0123456789abcdef0"].instance_market_options[0].market_type == "capacity-block"
    error_message = "The launch template must name the type and the market."
  }
}

run "refuses_a_reservation_outside_the_zones" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups = [{ instance_type = "g6e.2xlarge", capacity_reservation = { id = "cr-0123456789abcdef0", zone = "us-west-2d" } }]
  }
  expect_failures = [aws_eks_node_group.gpu]
}

run "refuses_a_spot_reservation_and_a_bucket_given_as_a_url" {
  command = plan
  module {
    source = "./modules/cluster"
  }
  variables {
    gpu_node_groups = [{ instance_type = "g6e.2xlarge", spot = true, capacity_reservation = { id = "cr-0123456789abcdef0", zone = "us-west-2a" } }]
    weights_bucket  = "s3://weights"
  }
  expect_failures = [var.gpu_node_groups, var.weights_bucket]
}
