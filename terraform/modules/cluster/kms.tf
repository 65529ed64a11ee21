# The use of whichever KMS keys encrypt a bucket: only through S3, and only for that bucket's objects.

locals {
  # S3 names the object in the encryption context, or the bucket if it has an S3 Bucket Key.
  kms_decrypt = {
    for bucket in distinct(compact(flatten([var.batch_bucket, local.model_buckets]))) : bucket => {
      Effect   = "Allow"
      Action   = ["kms:Decrypt"]
      Resource = "arn:${data.aws_partition.this.partition}:kms:*:*:key/*"
      Condition = {
        StringLike = {
          "kms:ViaService"                   = ["s3.*.amazonaws.com"]
          "kms:EncryptionContext:aws:s3:arn" = formatlist("arn:${data.aws_partition.this.partition}:s3:::${bucket}%s", ["", "/*"])
        }
      }
    }
  }
}
