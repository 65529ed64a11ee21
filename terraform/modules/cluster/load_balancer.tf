# Terraform owns the load balancer, so a destroy cannot leave it behind. The controller in the cluster may only keep its
# targets in step with the ingress pods. With pods as targets, one that is leaving gets no new request, even on a
# connection that is already open.

locals {
  listener_port = var.tls == null ? 80 : 443
}

resource "aws_security_group" "load_balancer" {
  name_prefix = "${var.name}-load-balancer-"
  description = "Clients of ${var.name}"
  vpc_id      = aws_vpc.this.id
}

resource "aws_vpc_security_group_ingress_rule" "clients" {
  # cidrsubnet clears the host bits, which AWS refuses.
  for_each = toset([for cidr in concat(var.allowed_cidrs, var.public ? [] : [var.vpc_cidr]) : cidrsubnet(cidr, 0, 0)])

  security_group_id = aws_security_group.load_balancer.id
  cidr_ipv4         = each.key
  ip_protocol       = "tcp"
  from_port         = local.listener_port
  to_port           = local.listener_port
}

resource "aws_vpc_security_group_egress_rule" "to_pods" {
  security_group_id = aws_security_group.load_balancer.id
  cidr_ipv4         = var.vpc_cidr
  ip_protocol       = "tcp"
  from_port         = var.port
  to_port           = var.port
}

resource "aws_vpc_security_group_ingress_rule" "from_load_balancer" {
  security_group_id            = aws_eks_cluster.this.vpc_config[0].cluster_security_group_id
  referenced_security_group_id = aws_security_group.load_balancer.id
  ip_protocol                  = "tcp"
  from_port                    = var.port
  to_port                      = var.port
}

resource "aws_lb" "this" {
  name                       = var.name
  load_balancer_type         = "application"
  internal                   = !var.public
  subnets                    = [for zone in local.zones : var.public ? aws_subnet.public[zone].id : aws_subnet.private[zone].id]
  security_groups            = [aws_security_group.load_balancer.id]
  idle_timeout               = var.idle_timeout_s
  drop_invalid_header_fields = true

  depends_on = [aws_internet_gateway.this]
}

resource "aws_lb_target_group" "this" {
  name                          = var.name
  vpc_id                        = aws_vpc.this.id
  target_type                   = "ip"
  protocol                      = "HTTP"
  port                          = 80 # unused: each target is registered with its own
  load_balancing_algorithm_type = "least_outstanding_requests"
  deregistration_delay          = min(var.drain_s, 3600)

  # The proxy's health and not the fleet's: with no engine up, the ingress still holds requests or says why it cannot.
  health_check {
    path              = "/-/healthz"
    interval          = 10
    healthy_threshold = 2
  }
}

resource "aws_lb_listener" "this" {
  load_balancer_arn = aws_lb.this.arn
  port              = local.listener_port
  protocol          = var.tls == null ? "HTTP" : "HTTPS"
  ssl_policy        = var.tls == null ? null : "ELBSecurityPolicy-TLS13-1-2-2021-06"
  certificate_arn   = var.tls == null ? null : var.tls.certificate_arn

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.this.arn
  }

  lifecycle {
    precondition {
      condition     = var.tls != null || var.allow_plain_http
      error_message = "Without tls, API keys, prompts and pictures reach the load balancer in clear text. Set tls, or set allow_plain_http = true if you trust the network."
    }
  }
}

# Serve's proxy answers /-/ itself, with no key. Prometheus scrapes /metrics inside the cluster.
resource "aws_lb_listener_rule" "internal_paths" {
  listener_arn = aws_lb_listener.this.arn
  priority     = 1

  condition {
    path_pattern {
      values = ["/-/*", "/metrics*"]
    }
  }

  action {
    type = "fixed-response"

    fixed_response {
      content_type = "text/plain"
      status_code  = "404"
    }
  }
}

resource "aws_route53_record" "this" {
  count = try(var.tls.zone_id, null) == null ? 0 : 1

  zone_id = var.tls.zone_id
  name    = var.tls.hostname
  type    = "A"

  alias {
    name                   = aws_lb.this.dns_name
    zone_id                = aws_lb.this.zone_id
    evaluate_target_health = false
  }
}
