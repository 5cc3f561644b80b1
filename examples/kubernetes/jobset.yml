# An acceptance of four nodes as a JobSet, for a cluster that queues work with Kueue. Without such a need,
# `pytest-fabric manifest` is simpler, and also gets the run's folder out.
#
# Checked against JobSet's CRD on a real API server. It has not run under the JobSet controller.
#
#   kubectl create configmap fabric --from-file=fabric.yaml
#   openssl rand -hex 32 | kubectl create secret generic fabric --from-file=token=/dev/stdin
#   kubectl apply -f jobset.yml
#   kubectl logs -f --tail=-1 -l jobset.sigs.k8s.io/jobset-name=fabric,batch.kubernetes.io/job-completion-index=0
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: fabric}
spec:
  network: {enableDNSHostnames: true}
  replicatedJobs:
    - name: nodes
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 4
          parallelism: 4
          backoffLimitPerIndex: 0   # with `backoffLimit`, another pod's failure would delete pod 0 and its log
          template:
            metadata: {labels: {app: fabric-jobset}}
            spec:
              restartPolicy: Never
              affinity:
                podAntiAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: fabric-jobset}}}
              tolerations:
                - {key: nvidia.com/gpu, operator: Exists}
              containers:
                - name: fabric
                  image: registry.example.com/fabric:1   # built from the Dockerfile
                  command:
                    - pytest
                    - --fabric
                    - --fabric-thresholds=/etc/pytest-fabric/fabric.yaml
                    - --fabric-join=fabric-nodes-0-0.fabric   # JOBSET-REPLICATEDJOB-0-0.JOBSET
                    - --fabric-node-count=4
                  env:
                    - {name: PYTEST_FABRIC_TOKEN, valueFrom: {secretKeyRef: {name: fabric, key: token}}}
                    - {name: PYTEST_FABRIC_KUBERNETES_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                  securityContext: {capabilities: {add: [IPC_LOCK]}}   # RDMA pins memory
                  resources: {limits: {nvidia.com/gpu: 8, rdma/ib: 1}}   # the RDMA name depends on the device plugin
                  volumeMounts:   # to keep the run's folder, also mount a volume at /results
                    - {name: shm, mountPath: /dev/shm}
                    - {name: thresholds, mountPath: /etc/pytest-fabric}
              volumes:
                - {name: shm, emptyDir: {medium: Memory}}
                - {name: thresholds, configMap: {name: fabric}}
