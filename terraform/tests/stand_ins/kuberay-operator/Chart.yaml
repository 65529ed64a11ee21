apiVersion: v2
name: kuberay-operator
description: The account of the operator in kuberay.py, with the scope that KubeRay's chart gives it for the same values.
version: 1.7.0
