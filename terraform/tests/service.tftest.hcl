# What the service module refuses at plan time.

mock_provider "helm" {}

variables {
  namespace    = "vl-serve"
  serve_config = "../configs/prod.yaml"
  image        = "vl-serve:0.1.0"
  secret       = { name = "vl-serve" }
}

run "refuses_a_missing_config" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    serve_config = "prod.yaml"
  }
  expect_failures = [var.serve_config]
}

run "refuses_an_image_without_a_tag" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    image = "images.test:5000/vl-serve"
  }
  expect_failures = [var.image]
}

run "refuses_the_latest_tag" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    image = "vl-serve:latest"
  }
  expect_failures = [var.image]
}

run "refuses_a_malformed_name" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    name = "VL_Serve"
  }
  expect_failures = [var.name]
}

run "refuses_unbounded_replicas" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    serve_config = "tests/refused/unbounded.yaml"
  }
  expect_failures = [output.manifests]
}

run "refuses_replicas_without_cpus" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    serve_config = "tests/refused/no-cpus.yaml"
  }
  expect_failures = [output.manifests]
}

run "refuses_fewer_gpus_than_ranks" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    serve_config = "tests/refused/too-few-gpus.yaml"
  }
  expect_failures = [output.manifests]
}

run "refuses_a_proxy_on_loopback" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    serve_config = "tests/refused/loopback.yaml"
  }
  expect_failures = [output.manifests]
}

run "refuses_an_ingress_that_may_land_on_a_gpu" {
  command = plan
  module {
    source = "./modules/service"
  }
  variables {
    serve_config = "tests/refused/no-selector.yaml"
  }
  expect_failures = [output.manifests]
}
