# Weights in S3: a bucket for them, and the Ray pods' right to read whichever buckets hold the model and its adapters.

locals {
  model_buckets = flatten([regexall("^[sS]3://([^/]+)", var.model.id), var.model.adapter_buckets])
}

# A new bucket is private and encrypted. A destroy fails while it holds anything.
resource "aws_s3_bucket" "weights" {
  count = var.weights_bucket == null ? 0 : 1

  bucket = var.weights_bucket
}

resource "aws_s3_bucket_public_access_block" "weights" {
  count = length(aws_s3_bucket.weights)

  bucket                  = aws_s3_bucket.weights[0].id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

# These two exist whatever the model is: a pod gets its credentials only if they existed when it was made.
resource "aws_iam_role" "weights" {
  name_prefix = "${var.name}-weights-"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "pods.eks.amazonaws.com" }, Action = ["sts:AssumeRole", "sts:TagSession"] }]
  })
}

resource "aws_eks_pod_identity_association" "weights" {
  cluster_name    = aws_eks_cluster.this.name
  namespace       = var.service_account.namespace
  service_account = var.service_account.name
  role_arn        = aws_iam_role.weights.arn
}

# The whole bucket, since during an upgrade the old Ray cluster still reads the folder of the old model.
resource "aws_iam_role_policy" "weights" {
  for_each = toset(local.model_buckets)

  name = "read-${each.key}"
  role = aws_iam_role.weights.name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = ["s3:ListBucket"], Resource = "arn:${data.aws_partition.this.partition}:s3:::${each.key}" },
      { Effect = "Allow", Action = ["s3:GetObject"], Resource = "arn:${data.aws_partition.this.partition}:s3:::${each.key}/*" },
      local.kms_decrypt[each.key],
    ]
  })
}
