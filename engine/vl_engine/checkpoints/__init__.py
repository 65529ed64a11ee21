"""A checkpoint's files: finding them in a folder, on the hub or in S3, and loading their tensors."""
