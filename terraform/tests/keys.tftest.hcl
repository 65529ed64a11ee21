# The root's keys. It is run with examples/7b.tfvars.

mock_provider "aws" {}

mock_provider "helm" {}

mock_provider "kubernetes" {}

override_module {
  target = module.cluster
  outputs = {
    api             = { cluster_name = "mock", host = "", ca_certificate = "" }
    url             = "http://lb.test"
    load_balancer   = { dns_name = "lb.test", target_group_arn = "arn:mock", idle_timeout_s = 60 }
    node_selectors  = { cpu = {}, gpu = {} }
    node_cache_path = "/mnt/cache"
    redis           = null
    vpc_id          = "vpc-0"
  }
}

variables {
  api_key  = "not-a-real-api-key"
  api_keys = "[{key: not-a-real-named-key}]"
}

run "refuses_a_public_endpoint_without_a_key" {
  command = plan
  variables {
    api_key = ""
  }
  expect_failures = [var.api_key]
}

run "refuses_a_short_key_in_a_list_and_a_misspelt_limit" {
  command = plan
  variables {
    api_key  = "not-a-real-api-key,short"
    api_keys = "[{key: not-a-real-named-key, tokens_a_minute: 5}]"
  }
  expect_failures = [var.api_key, var.api_keys]
}

run "refuses_an_api_key_as_the_metrics_key" {
  command = plan
  variables {
    metrics_key = "not-a-real-named-key"
  }
  expect_failures = [var.metrics_key]
}

run "takes_a_list_of_keys" {
  command = plan
  variables {
    api_key     = ["not-a-real-api-key", "not-a-real-second-key"]
    api_keys    = ""
    metrics_key = "not-a-real-metrics-key\n"
  }
  assert {
    condition     = local.secrets["metrics-key"] == "not-a-real-metrics-key"
    error_message = "The Secret must hold the metrics key that was given."
  }
  assert {
    condition     = local.secrets["api-key"] == "not-a-real-api-key,not-a-real-second-key" && !contains(keys(local.secrets), "api-keys")
    error_message = "The Secret must hold both keys, and no empty list of named ones, which an ingress refuses."
  }
}
