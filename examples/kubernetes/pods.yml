# Keeps one idle pod on each of four nodes, for `pytest --fabric --fabric-exec`. See docs/guide/launchers.md.
#
# The RDMA resource's name depends on the cluster's device plugin.
# The namespace must allow IPC_LOCK, which the Pod Security level `baseline` refuses.
# Reports name the pods. `kubectl get pods -l app=fabric -o wide` shows each one's node.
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
          securityContext: {capabilities: {add: [IPC_LOCK]}}   # RDMA pins memory
          resources: {limits: {nvidia.com/gpu: 8, rdma/ib: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}   # the default 64 MB is too little for NCCL
