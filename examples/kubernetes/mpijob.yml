# An acceptance of four nodes as an MPIJob. No mpirun is needed: pytest finds the operator's host file, and reaches
# the workers with the operator's ssh key. Build the image with `docker build --target ssh`.
#
# Checked against the MPIJob CRD on a real API server. It has not run under the MPI operator.
#
#   kubectl create configmap fabric --from-file=fabric.yaml
#   kubectl apply -f mpijob.yml
#   kubectl logs -f job/fabric-launcher
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: fabric}
spec:
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy: {backoffLimit: 0, cleanPodPolicy: Running}   # a rejected cluster is not tried again
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: fabric
              image: registry.example.com/fabric-ssh:1
              command: [pytest, --fabric, --fabric-thresholds=/etc/pytest-fabric/fabric.yaml]
              volumeMounts:   # to keep the run's folder, also mount a volume at /results
                - {name: thresholds, mountPath: /etc/pytest-fabric}
          volumes:
            - {name: thresholds, configMap: {name: fabric}}
    Worker:
      replicas: 4
      template:
        metadata: {labels: {app: fabric-mpijob}}
        spec:
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: fabric-mpijob}}}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
          containers:
            - name: node
              image: registry.example.com/fabric-ssh:1
              # A login gets none of the container's variables, so put NCCL_* and LD_LIBRARY_PATH under `env` in the
              # threshold file. StrictModes would refuse the permissions of the volume that holds the key.
              command:
                - sh
                - -c
                - >-
                  ssh-keygen -A && exec /usr/sbin/sshd -De -o StrictModes=no
                  -o "SetEnv=PYTEST_FABRIC_KUBERNETES_NODE=$NODE"
              env:
                - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
              readinessProbe: {tcpSocket: {port: 22}}
              securityContext: {capabilities: {add: [IPC_LOCK, SYS_CHROOT]}}   # for RDMA, and for sshd
              resources: {limits: {nvidia.com/gpu: 8, rdma/ib: 1}}   # the RDMA name depends on the device plugin
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
          volumes:
            - {name: shm, emptyDir: {medium: Memory}}
