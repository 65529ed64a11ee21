# The whole root, run once with each file in examples/. The Python tests read the state that this leaves.

mock_provider "helm" {}

mock_provider "kubernetes" {}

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
  api_key   = "not-a-real-api-key, not-a-real-second-key\n"
  api_keys  = "- key: not-a-real-named-key\r\n  name: batch\r\n  priority: 10\r\n"
  hub_token = "not-a-real-hub-token"
}

run "applies_from_nothing" {
  assert {
    condition     = output.endpoint == (var.tls != null ? "https://vl.example.com/v1" : "http://lb.test/v1")
    error_message = "The endpoint is ${output.endpoint}."
  }
  assert {
    condition     = startswith(output.curl, "curl ${output.endpoint}/chat/completions ")
    error_message = "The curl line misses the endpoint."
  }
  assert {
    condition     = local.secrets["metrics-key"] == sha256("metrics:not-a-real-api-key") && local.secrets["api-keys"] == var.api_keys
    error_message = "Prometheus must get a key of its own, and the ingress the named keys as they were written."
  }
}
