# The right of a batch job's pods to read documents and write records. The serving pods do not get it.

resource "aws_iam_role" "batch" {
  count = var.batch_bucket == null ? 0 : 1

  name_prefix        = "${var.name}-batch-"
  assume_role_policy = aws_iam_role.weights.assume_role_policy
}

# examples/rayjob.yaml makes this service account.
resource "aws_eks_pod_identity_association" "batch" {
  count = length(aws_iam_role.batch)

  cluster_name    = aws_eks_cluster.this.name
  namespace       = var.service_account.namespace
  service_account = "${var.service_account.name}-batch"
  role_arn        = aws_iam_role.batch[0].arn
}

# A job may read the whole bucket and the model's, and can change nothing outside records/.
resource "aws_iam_role_policy" "batch" {
  count = length(aws_iam_role.batch)

  name = "read-documents-write-records"
  role = aws_iam_role.batch[0].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = concat(values(local.kms_decrypt), [
      merge(local.kms_decrypt[var.batch_bucket], { Action = ["kms:GenerateDataKey"] }),
      { Effect = "Allow", Action = ["s3:ListBucket"], Resource = local.batch_reads },
      { Effect = "Allow", Action = ["s3:GetObject"], Resource = [for bucket in local.batch_reads : "${bucket}/*"] },
      {
        Effect   = "Allow"
        Action   = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        Resource = ["${local.batch_reads[0]}/records/*"]
      },
    ])
  })
}

locals {
  batch_reads = [
    for bucket in distinct(compact(flatten([var.batch_bucket, local.model_buckets]))) :
    "arn:${data.aws_partition.this.partition}:s3:::${bucket}"
  ]
}
