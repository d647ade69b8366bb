# A Ray cluster for tidetune on Kubernetes, with KubeRay 1.6 or later. See docs/guides/deploy.md.
# Replace REGISTRY, and create the secret `tidetune-credentials` first.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tidetune
spec:
  rayVersion: "2.61.0"
  # The operator generates a random token, and stores it in a secret named after the cluster.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # the head runs the search's driver, and no trials
    template:
      spec:
        securityContext: &unprivileged-pod
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        containers:
          - name: ray-head
            image: &image REGISTRY/tidetune:0.3.0
            envFrom: &credentials
              - secretRef:
                  name: tidetune-credentials
            securityContext: &unprivileged-container
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: *unprivileged-pod
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              envFrom: *credentials
              securityContext: *unprivileged-container
              resources:
                requests: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
---
# Only the cluster's own pods may connect. `kubectl port-forward` still works.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tidetune
spec:
  podSelector:
    matchLabels:
      ray.io/cluster: tidetune
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              ray.io/cluster: tidetune
