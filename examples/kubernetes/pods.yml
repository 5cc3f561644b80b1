# Keeps one idle pod on each of four nodes, for `pytest --fabric --fabric-exec`. See docs/guide/launchers.md.
#
# The RDMA resource's name depends on the cluster's device plugin.
# The namespace must allow IPC_LOCK, which the Pod Security level `baseline` refuses.
# It has run on real kubelets without GPUs, with another image.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: fabric}
spec:
  replicas: 4
  serviceName: fabric
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: fabric}}
  template:
    metadata: {labels: {app: fabric}}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: fabric}}}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: node
          image: registry.example.com/train:latest   # any image with Python and torch
          command: [sleep, infinity]
          env:   # lets findings name the node, and a switch map find the pod
            - {name: PYTEST_FABRIC_KUBERNETES_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          securityContext: {capabilities: {add: [IPC_LOCK]}}   # RDMA pins memory
          resources: {limits: {nvidia.com/gpu: 8, rdma/ib: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}   # the default 64 MB is too little for NCCL
