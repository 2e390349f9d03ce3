apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: inferlane
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: triton, version: "2", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: inferlane
      args:
        - serve
        - /mnt/models
        - --http-port=8080
        - --grpc-port=9000
        - --drain-delay-secs=5
        - --exit-timeout-secs=20
        - --log-format=json
      readinessProbe: # KServe's own only connects, and the ports open before the models load
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 2
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {}
