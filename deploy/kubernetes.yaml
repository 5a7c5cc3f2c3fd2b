# vLLM with the 2-bit cache. One volume keeps the weights, the profile and the compiled kernels for all replicas.
# The first replica calibrates, and any others wait for its profile.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qwen3-8b-cache
spec:
  accessModes: [ReadWriteMany]  # with file locks, as NFS 4 has
  resources:
    requests:
      storage: 50Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-8b
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: qwen3-8b}
  template:
    metadata:
      labels: {app: qwen3-8b}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a service named vllm would set VLLM_PORT
      containers:
        - name: vllm
          image: registry.example.com/oscar-kv:0.2.0  # yours, from deploy/Dockerfile
          args:
            - Qwen/Qwen3-8B
            - --revision=main  # pin a commit: each new one is calibrated anew
            - --kv-cache-dtype=int2
          env:
            - {name: OSCAR_KV_CACHE, value: /cache/oscar-kv}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
            # To serve the profile that you signed off, copy it to the volume and name it:
            # - {name: OSCAR_KV_PROFILE, value: /cache/signed-off.safetensors}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
          startupProbe:  # 30 minutes, since the first start downloads and calibrates
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: qwen3-8b-cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen3-8b
spec:
  selector: {app: qwen3-8b}
  ports:
    - {name: http, port: 8000, targetPort: http}
